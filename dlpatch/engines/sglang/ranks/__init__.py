"""Several ranks: experts, replicas and stages on different devices."""
