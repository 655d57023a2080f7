//! The paper's recipes, which are compiled into the binary.

use sweeps::BuiltInRecipes;

/// Pairs each name with the text of that file in `recipes/`.
macro_rules! embed {
    ($($name:literal,)*) => {
        &[$(($name, include_str!(concat!("../../../recipes/", $name))),)*]
    };
}

/// Every file of `recipes/`.
pub const RECIPES: BuiltInRecipes = BuiltInRecipes(embed![
    "demo.toml",
    "table1.toml",
    "table2.toml",
    "table3.toml",
    "iemocap.toml",
    "override.toml",
    "backbones.toml",
    "permanent.toml",
    "diagnosis.toml",
    "mrbench-h.toml",
    "paper.toml",
    "search.toml",
    "norm.toml",
    "own-method.toml",
    "ridge.py",
]);
