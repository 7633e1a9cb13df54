"""The kernels for a V of 512 columns: MLA and DeepSeek-V4. A CTA holds 64 rows, and all their output."""
