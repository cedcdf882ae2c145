"""Speculative decoding. SGLang's workers draft and verify, and these modules give them the device."""
