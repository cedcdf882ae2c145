"""The SGLang adapter. `pack` declares its patches; what needs torch or the engine is imported lazily."""
