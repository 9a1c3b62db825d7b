"""The parts with which a family describes itself to llama.cpp. They read no weights, and need no gguf extra."""
