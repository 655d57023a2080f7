//! How a metric's values are formatted, and which direction is better.

/// A metric that a table shows.
#[derive(Clone, Debug, PartialEq)]
pub struct Metric {
    /// The key in [`crate::Cell::metrics`].
    pub name: String,
    /// The factor by which values are multiplied for display: 100 for a percentage.
    pub scale: f64,
    /// The number of decimals, or `None` for four significant digits.
    pub decimals: Option<usize>,
    /// `None` if the direction is unknown, or if neither direction is better.
    pub higher_is_better: Option<bool>,
}

impl Metric {
    /// An unscaled metric, whose direction is inferred from its name.
    pub fn named(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            scale: 1.0,
            decimals: None,
            higher_is_better: sweeps::higher_is_better(name),
        }
    }

    /// Formats `value`. Without fixed decimals, it gets as many decimals as show four significant
    /// digits of `magnitude`, so that related numbers line up.
    pub(crate) fn format_at(&self, value: f64, magnitude: f64) -> String {
        let text = match self.decimals {
            Some(decimals) => format!("{:.decimals$}", value * self.scale),
            None if magnitude == 0.0 => "0".to_owned(),
            None if (1e-3..1e9).contains(&magnitude) => {
                format!(
                    "{value:.*}",
                    (3.0 - magnitude.log10().floor()).max(0.0) as usize
                )
            }
            None => format!("{value:.3e}"),
        };
        match text.strip_prefix('-') {
            Some(digits) if is_zero(digits) => digits.to_owned(),
            _ => text,
        }
    }

    /// Formats a single value.
    pub fn format(&self, value: f64) -> String {
        self.format_at(value, value.abs())
    }

    /// As [`Self::format_at`], with a plus sign before a positive value.
    pub(crate) fn format_signed(&self, value: f64, magnitude: f64) -> String {
        let text = self.format_at(value, magnitude);
        if value > 0.0 && !is_zero(&text) {
            format!("+{text}")
        } else {
            text
        }
    }

    /// The name, and the scale unless it is 1.
    pub(crate) fn axis_label(&self) -> String {
        if self.scale == 1.0 {
            self.name.clone()
        } else {
            format!("{} × {}", self.name, self.scale)
        }
    }
}

/// Whether a formatted number has been rounded to zero. Such a number is shown without a sign.
fn is_zero(digits: &str) -> bool {
    digits.parse() == Ok(0.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_have_four_significant_digits() {
        let metric = Metric::named("x");
        let shown =
            [0.5, 123.456, 54321.0, 2.5e-7, 0.0].map(|value| metric.format_at(value, value));
        assert_eq!(shown, ["0.5000", "123.5", "54321", "2.500e-7", "0"]);
    }

    #[test]
    fn a_value_that_rounds_to_zero_has_no_sign() {
        let shown =
            [-1e-9, 1e-9, 0.5, -0.5].map(|value| Metric::named("x").format_signed(value, 1.0));
        assert_eq!(shown, ["0.000", "0.000", "+0.500", "-0.500"]);
    }

    #[test]
    fn only_an_unambiguous_name_gives_a_direction() {
        let names = ["val/Loss", "acc_test", "loss_scale", "acc_drop", "score"];
        let found = names.map(|name| Metric::named(name).higher_is_better);
        assert_eq!(found, [Some(false), Some(true), None, None, None]);
    }
}
