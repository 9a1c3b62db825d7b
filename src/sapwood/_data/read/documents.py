"""Takes the text out of PDF, HTML and Word files, and tells text that is no document from text that is.

PDFium reads PDF. mammoth turns Word into HTML, and markdownify turns HTML into text.
"""

import codecs
import io
import re
import threading
import warnings
import zipfile
from importlib.util import find_spec
from typing import IO, Any

from sapwood._data.records import BadRow
from sapwood._errors import Refused, first_line

_HTML_SUFFIXES = (".html", ".htm", ".xhtml")
SUFFIXES = (".pdf", *_HTML_SUFFIXES, ".docx")
EXPANSIONS = {".pdf": 0.1, ".docx": 0.3, **dict.fromkeys(_HTML_SUFFIXES, 0.3)}  # guesses at text's size over a file's
_LIBRARIES = ("pypdfium2", "mammoth", "markdownify", "lxml")

# A file is read whole, and markup takes many times its size in memory.
_MAX_FILE_BYTES = 2**28
_MAX_MARKUP_BYTES = 2**25
_ENCRYPTED = "the document is encrypted (save it again without a password)"
_OLE_MAGIC = b"\xd0\xcf\x11\xe0"  # Word's container for encrypted documents, and for those from before 2007

_UNSEEN = "head, script, style, noscript, template, svg, nav, [role=navigation], [hidden], a.headerlink, .linenos"
_LAYOUT_CONTENT = ["table", "pre", "h1", "h2", "h3"]
_UNMARKED = ["a", "img", "video", "b", "strong", "i", "em"]

_CONTROL_BYTE = re.compile(rb"[\x00-\x06\x0e-\x19\x1c-\x1f]")
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----(\s|\\n|[\w-]+: .*\n){1,20}[A-Za-z0-9+/]{40}")
_pdfium_lock = threading.Lock()  # PDFium may be used by only one thread at a time


def is_binary(head: bytes) -> bool:
    """Returns whether a file that starts with these bytes is no text in any encoding."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return False
    return b"\0" in head or len(_CONTROL_BYTE.findall(head)) > 1 + len(head) // 50


def has_private_key(text: str) -> bool:
    """Returns whether text holds a private key in the form that OpenSSL, SSH and PGP write."""
    return bool(_PRIVATE_KEY.search(text))


def check_extra(name: str) -> None:
    """Refuses the PDF, HTML or Word file of this name, if the libraries that read those are missing."""
    if not all(map(find_spec, _LIBRARIES)):
        raise Refused(
            f"{name} needs an extra, as all PDF, HTML and Word files do: pip install 'sapwood[documents]'. "
            "Or name the other files with a glob."
        )


def text_of(file: IO[bytes], suffix: str) -> str:
    """Returns the text of a file with one of `SUFFIXES`. It raises `BadRow` if that can't be had."""
    limit = _MAX_MARKUP_BYTES if suffix in _HTML_SUFFIXES else _MAX_FILE_BYTES
    content = _content_within(file, limit)
    if not content:
        return ""
    try:
        if suffix == ".pdf":
            return _pdf_text(content)
        return _word_text(content) if suffix == ".docx" else _html_text(content)
    except (BadRow, MemoryError):
        raise
    except RecursionError:
        raise BadRow("the document's markup is nested too deeply") from None
    except Exception as error:  # each parser has its own
        raise BadRow(f"the document is damaged, or is no {suffix} file", first_line(error)) from None


def _content_within(file: IO[bytes], limit: int) -> bytes:
    content = io.BytesIO()
    while block := file.read(2**20):
        content.write(block)
        _check_size(content.tell(), limit)
    return content.getvalue()


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise BadRow(f"the document is over the limit of {limit // 2**20} MiB (split it, or save it as text)")


def _pdf_text(content: bytes) -> str:
    """Returns the text of a PDF's pages, with an empty line between them."""
    import pypdfium2

    pages = []
    with _pdfium_lock:
        try:
            document = pypdfium2.PdfDocument(content)
        except pypdfium2.PdfiumError as error:
            if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
                raise BadRow(_ENCRYPTED) from None
            raise
        try:
            for page in document:
                pages.append(page.get_textpage().get_text_range().strip())
                page.close()
        finally:
            document.close()
    text = "\n\n".join(filter(None, pages)).replace("\r\n", "\n")
    # PDFium puts a mark in place of a hyphen that ends a line. Other control characters stand for unknown glyphs.
    text = re.sub(r"[\x00-\x08\x0b-\x1f\ufffe]", "", text)
    if not any(map(str.isalnum, text)):
        raise BadRow("the PDF has no text, as a scan has none (run OCR on it)")
    return text


def _word_text(content: bytes) -> str:
    """Returns a Word document's text, with its tables and footnotes."""
    import mammoth

    if content.startswith(_OLE_MAGIC):
        is_encrypted = "EncryptedPackage".encode("utf-16-le") in content
        raise BadRow(_ENCRYPTED if is_encrypted else "the document is in Word's old format (save it again as .docx)")
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        markup_bytes = sum(member.file_size for member in archive.infolist() if member.filename.endswith(".xml"))
    _check_size(markup_bytes, _MAX_MARKUP_BYTES)
    converted = mammoth.convert_to_html(io.BytesIO(content), convert_image=lambda _: [])
    text = _html_text(converted.value)
    if not text:
        raise BadRow("the Word document has no text")
    return text


def _html_text(markup: str | bytes) -> str:
    """Returns what a reader sees of a page, with headings, lists, code blocks and tables as Markdown has them."""
    from bs4 import BeautifulSoup, UnusualUsageWarning
    from markdownify import MarkdownConverter

    with warnings.catch_warnings(action="ignore", category=UnusualUsageWarning):
        page = BeautifulSoup(_decoded(markup) if isinstance(markup, bytes) else markup, "lxml")
    for element in page.select(_UNSEEN):
        element.extract()
    for table in page.find_all("table"):
        if table.find(_LAYOUT_CONTENT):
            _as_blocks(table)
    converter = MarkdownConverter(
        heading_style="atx",
        bullets="-",
        strip=_UNMARKED,
        escape_asterisks=False,
        escape_underscores=False,
        table_infer_header=True,
    )
    return str(converter.convert_soup(page)).strip()


def _decoded(markup: bytes) -> str:
    """Decodes a page by its byte-order mark, as UTF-8 if it is that, or else as it declares or as browsers do."""
    from bs4.dammit import EncodingDetector

    markup, marked = EncodingDetector.strip_byte_order_mark(markup)
    if not marked and is_binary(markup[: 2**13]):
        raise ValueError("it is binary")
    try:
        text = markup.decode(marked or "utf-8")
    except UnicodeDecodeError:
        declared = EncodingDetector.find_declared_encoding(markup, is_html=True)
        text = markup.decode(marked or declared or "windows-1252")
    return text.replace("\r\n", "\n")


def _as_blocks(table: Any) -> None:
    """Makes plain blocks of the cells of a table that only lays a page out, which would each become one line."""
    cells = [cell for cell in table.find_all(["tr", "td", "th"]) if cell.find_parent("table") is table]
    for element in table, *cells:
        element.name = "div"
