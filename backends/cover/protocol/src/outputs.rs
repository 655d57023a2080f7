//! The names of the files in the output folders of the paper's jobs.

/// The prepared corpus, written by `prepare` and `hide`.
pub const CORPUS: &str = "corpus.safetensors";
/// The prediction table, written by `train`, by a `predict` job that steers, and for a scored command.
pub const PREDICTIONS: &str = "predictions.safetensors";
/// The weights of the best epoch under the authors' tensor names, written by `train`.
pub const BEST_WEIGHTS: &str = "best.safetensors";
/// The losses and validation scores of each epoch, written by `train`. While a training runs, the
/// file is in its checkpoint folder.
pub const HISTORY: &str = "history.json";
