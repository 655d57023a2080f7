//! Distinguishes a number in quotes from other strings that a program reports, such as a commit
//! hash.

/// The largest integer up to which a float holds every integer.
const MAX_EXACT_INTEGER: u64 = 1 << 53;

/// Parses `text` if it is formatted as programs print numbers. Returns `None` for text that only
/// happens to parse, such as `007`, an id too long for a float, or a hash like `1234e56`.
pub fn parse(text: &str) -> Option<f64> {
    let number: f64 = text.trim().parse().ok()?;
    let unsigned = text.trim().trim_start_matches(['+', '-']);
    let is_digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    let is_number = match unsigned.split_once(['e', 'E']) {
        Some((mantissa, exponent)) if is_digits(mantissa) && is_digits(exponent) => {
            mantissa.len() == 1 && number.is_normal() && !exponent.starts_with('0')
        }
        None if is_digits(unsigned) => {
            let is_padded = unsigned.len() > 1 && unsigned.starts_with('0');
            !is_padded
                && unsigned
                    .parse()
                    .is_ok_and(|whole: u64| whole <= MAX_EXACT_INTEGER)
        }
        _ => true,
    };
    is_number.then_some(number)
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn only_what_is_printed_as_a_number_is_one() {
        for number in [
            "0", "-12", ".5", "0.75", "1e-4", "1e5", "12e+3", "1.25E10", "-inf",
        ] {
            assert_eq!(parse(number), Some(number.parse().unwrap()), "{number}");
        }
        for text in [
            "1234e56",
            "1e56789",
            "0e12345",
            "1e00012",
            "007",
            "9007199254740993",
            "75%",
        ] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
