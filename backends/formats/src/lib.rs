//! Readers for Python pickles, PyTorch's `.pt` files, JSONL and Hugging Face model folders, and a
//! client of the Hugging Face hub. No reader executes anything from a file.

pub mod array;
pub mod backbone;
pub mod files;
pub mod hub;
pub mod jsonl;
pub mod pickle;
pub mod torch;
