//! Compares names regardless of case and punctuation.

/// Whether two names differ only in case and punctuation, as `TFR-Net` and `tfr_net` do.
pub fn same_name(a: &str, b: &str) -> bool {
    letters(a).eq(letters(b))
}

fn letters(name: &str) -> impl Iterator<Item = char> {
    (name.chars().filter(|c| c.is_alphanumeric())).flat_map(char::to_lowercase)
}
