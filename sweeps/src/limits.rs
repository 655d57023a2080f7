//! Limits that keep the time and memory of planning bounded. docs/recipes.md lists them.

/// The size of one recipe file.
pub const MAX_FILE_BYTES: u64 = 4 << 20;
/// The nesting depth of lists and tables. A plan nests a value more deeply than its recipe did, and
/// serde_json stops at 128 levels.
pub const MAX_DEPTH: usize = 16;
/// The length of one key, including the keys of the enclosing tables.
pub const MAX_KEY_BYTES: usize = 1000;
/// The number of keys in one table.
pub const MAX_KEYS: usize = 1000;
/// The number of rounds in a search.
pub const MAX_ROUNDS: usize = 20;
/// The number of runs in one recipe.
pub const MAX_RUNS: usize = 1_000_000;
/// The number of parameter values, summed over a recipe's runs.
pub const MAX_VALUES: usize = 30 * MAX_RUNS;
