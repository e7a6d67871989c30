"""The one format of the hot path: plain TFRecord files of packed int64 lists."""
