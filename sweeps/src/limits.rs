//! The limits that keep a recipe's cost in proportion to what it says. docs/recipes.md lists them.

/// The bytes of one file.
pub const FILE_BYTES: u64 = 4 << 20;
/// How deeply lists and tables nest. A plan holds a value deeper than its recipe did, and JSON's
/// reader stops at 128 levels.
pub const DEPTH: usize = 16;
/// The bytes of one key, with those of the tables around it.
pub const KEY_BYTES: usize = 1000;
/// The keys of one table.
pub const KEYS: usize = 1000;
/// The rounds of a search.
pub const ROUNDS: usize = 20;
/// The runs of one recipe.
pub const RUNS: usize = 1_000_000;
/// The values that those runs are given, all together.
pub const VALUES: usize = 30 * RUNS;
