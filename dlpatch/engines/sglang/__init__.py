"""The SGLang adapter. It imports torch and the engine only when one of its patches runs."""
