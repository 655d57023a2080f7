//! Readers for pickles, PyTorch archives, JSONL and Hugging Face models, and the hub client.

pub mod array;
pub mod backbone;
pub mod files;
pub mod hub;
pub mod jsonl;
pub mod pickle;
pub mod torch;
