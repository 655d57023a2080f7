pub mod backbone;
pub mod settings;
