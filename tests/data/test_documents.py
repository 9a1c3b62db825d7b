"""Any text file is a document, and so is a PDF, HTML or Word file."""

import gzip
import io
import zipfile

import corpora
import fsspec
import pytest
from PIL import Image

import sapwood
from sapwood._config.data import Source
from sapwood._data.read import containers, documents
from sapwood._data.read.sources import parts_of

KEY = f"-----BEGIN OPENSSH PRIVATE KEY-----\n{'A' * 70}\n"
PAGE = """<html><head><title>Tab</title><style>p {color: red}</style></head><body><nav>Home</nav>
<h1>Oak &amp; ash</h1><script>track()</script><!-- unseen -->
<p>Both <b>grow</b>
<a href="x.html">slowly</a> in snake_case.<p>Café
<table><tr><td><pre>def grow():
    return 2 * 3</pre></td></tr></table>
<table><tr><th>Tree<th>Height<tr><td>oak<td>40</table>"""
PAGE_TEXT = """# Oak & ash

Both grow
slowly in snake_case.

Café

```
def grow():
    return 2 * 3
```

| Tree | Height |
| --- | --- |
| oak | 40 |"""


def pdf(*pages, trailer=""):
    """Returns a PDF with a line of text on each page."""
    kids = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(pages)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>"]
    font = "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    for text in pages:
        drawing = f"BT /F 12 Tf 20 100 Td ({text}) Tj ET"
        objects.append(f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 200 200]{font}/Contents {len(objects) + 2} 0 R>>")
        objects.append(f"<</Length {len(drawing)}>>\nstream\n{drawing}\nendstream")
    body = "".join(f"{number} 0 obj\n{content}\nendobj\n" for number, content in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<</Root 1 0 R{trailer}>>\n%%EOF".encode()


def docx(*blocks):
    """Returns a Word document. A block is a paragraph's text, or a table's rows."""

    def markup(block):
        if isinstance(block, str):
            return f"<w:p><w:r><w:t>{block}</w:t></w:r></w:p>"
        rows = ("".join(f"<w:tc>{markup(cell)}</w:tc>" for cell in row) for row in block)
        return f"<w:tbl>{''.join(f'<w:tr>{row}</w:tr>' for row in rows)}</w:tbl>"

    namespace = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
    body = "".join(map(markup, blocks))
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("word/document.xml", f"<w:document {namespace}><w:body>{body}</w:body></w:document>")
    return content.getvalue()


def scan():
    Image.new("L", (20, 20), 100).save(content := io.BytesIO(), "PDF")
    return content.getvalue()


def rows_of(name, content):
    return [row for _, row in containers.rows_in(io.BytesIO(content), name, lambda _: False)]


def folder_of(tmp_path, files):
    for name, content in files.items():
        (file := tmp_path / "manuals" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / "manuals"


def names_in(path, is_literal=False):
    return [part.name.rpartition("/")[2] for part in parts_of(Source(path=path), "train", is_literal=is_literal)]


TEXTS = {
    "a.PDF": (pdf("the old oak", "", "the young ash"), "the old oak\n\nthe young ash"),
    "a.docx": (docx("Oak", [["a", "b"], ["1", "2"]]), "Oak\n\n| a | b |\n| --- | --- |\n| 1 | 2 |"),
    "a.html": (PAGE.encode(), PAGE_TEXT),
    "a.html.gz": (gzip.compress(PAGE.encode("utf-8-sig")), PAGE_TEXT),
    "windows.htm": (PAGE.replace("\n", "\r\n").encode("cp1252"), PAGE_TEXT),
    "wide.htm": (PAGE.encode("utf-16"), PAGE_TEXT),
    "declared.html": ('<meta charset="koi8-r"><p>дуб'.encode("koi8-r"), "дуб"),
    "a.py": (b"\xef\xbb\xbfoak = {\r\n}\r\n", "oak = {\n}\n"),
    "NEWS": (b'{"text": "no row"}', '{"text": "no row"}'),
}
LOCKED = f"/ID[<00><00>]/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{'11' * 32}>/U<{'22' * 32}>>>"
CAUSES = {
    "scan.pdf": (scan(), "has no text"),
    "locked.pdf": (pdf("oak", trailer=LOCKED), "encrypted"),
    "cut.pdf": (pdf("oak")[:40], "damaged"),
    "locked.docx": (b"\xd0\xcf\x11\xe0" + "EncryptedPackage".encode("utf-16-le"), "encrypted"),
    "cut.docx": (docx("oak")[:99], "damaged"),
    "blank.docx": (docx(), "has no text"),
    "binary.html": (bytes(range(256)), "damaged"),
    "huge.html": (b"<p>" * 2**19, "over the limit"),
    "program": (b"\x7fELF\0\0", "not UTF-8"),
    "deploy.py": (f'key = """{KEY}"""'.encode(), "private key"),
}


@pytest.mark.parametrize("name", TEXTS)
def test_a_document_gives_its_text(name):
    content, text = TEXTS[name]
    assert [row.text for row in rows_of(name, content)] == [text]
    assert not rows_of(name, gzip.compress(b"") if name.endswith(".gz") else b"")


@pytest.mark.parametrize("name", CAUSES)
def test_a_document_without_text_to_train_on_is_a_bad_row(monkeypatch, name):
    monkeypatch.setattr(documents, "_MAX_MARKUP_BYTES", 2**20)
    content, cause = CAUSES[name]
    [bad] = rows_of(name, content)
    assert cause in bad.cause


def test_documents_give_the_same_examples_streamed_and_stored(job, tmp_path):
    files = {"a.pdf": pdf("oak"), "b.docx": docx("ash"), "c.html": "<p>elm", "d.rst": "pine", "scan.pdf": scan()}
    job |= {"data.train": folder_of(tmp_path, files)}
    with pytest.raises(sapwood.Refused, match=r"scan\.pdf has 1 row.*\n +the PDF has no text"):
        sapwood.data(job)
    job |= {"data.bad_rows": "skip"}
    assert sapwood.data(job)["examples"] == 4
    [step] = corpora.Streamed(job, {"steps": 1}).texts_by_step()
    assert sorted(step) == ["ash", "elm", "oak", "pine"]


@pytest.mark.parametrize("protocol", ["", "memory:/"])
def test_binary_files_hidden_files_and_keys_are_left_out_and_reported(tmp_path, capsys, protocol):
    files = {"a.tex": "oak", "NEWS": "ash", "program": b"\x7fELF\0", "deploy": KEY, "id_rsa": "", "site.pem": ""}
    folder = folder_of(
        tmp_path, files | {".env": "A=1", ".git/HEAD": "ref", "~$a.docx": "lock", "secrets.yaml": "a: 1"}
    )
    if protocol:
        fsspec.filesystem("memory").put(str(folder), str(folder), recursive=True)
    assert names_in(f"{protocol}{folder}") == ["NEWS", "a.tex"]
    said = capsys.readouterr().err
    assert "in other formats" in said and "that may hold keys" in said and "hidden files and folders" in said
    with pytest.raises(sapwood.Refused, match="looks like a file of keys"):
        names_in(folder / "deploy")
    with pytest.raises(sapwood.Refused, match="isn't in a format"):
        names_in(folder / "program")


def test_a_stray_table_among_documents_is_pointed_out_with_a_glob_that_works(tmp_path, capsys):
    folder = folder_of(tmp_path, {"a.rst": "the old oak", "b/c.rst": "the young ash", "sizes.csv": "a,b\n1,2"})
    assert names_in(folder) == ["sizes.csv"]
    assert names_in(capsys.readouterr().err.split("'")[1]) == ["a.rst", "c.rst"]


def test_a_run_that_a_release_began_reads_the_files_that_it_did(tmp_path):
    folder = folder_of(tmp_path, {"a.md": "oak", "b.rst": "ash", "c.pdf": pdf("elm"), "package.json": "{}"})
    assert names_in(folder) == ["a.md", "b.rst", "c.pdf"]
    assert names_in(folder, is_literal=True) == ["a.md", "package.json"]


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "find_spec", lambda name: None)
    folder = folder_of(tmp_path, {"a.md": "oak", "b.pdf": pdf("ash")})
    with pytest.raises(sapwood.Refused, match=r"b\.pdf needs an extra.*sapwood\[documents\]"):
        names_in(folder)
    assert names_in(folder / "*.md") == ["a.md"]
