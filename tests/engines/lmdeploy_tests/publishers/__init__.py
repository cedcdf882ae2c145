"""The models that lmdeploy has only in their publishers' layouts."""
