//! How a metric is shown, and which way is better.

/// One of a table's metrics.
#[derive(Clone, Debug, PartialEq)]
pub struct Metric {
    /// As in [`crate::Cell::metrics`].
    pub name: String,
    /// 100 for a percentage.
    pub scale: f64,
    /// The digits after the point; `None` for four significant ones.
    pub decimals: Option<usize>,
    /// `None` if it is not known, or the metric only describes.
    pub higher_is_better: Option<bool>,
}

impl Metric {
    /// A metric of a user's program, with the direction that its name gives.
    pub fn named(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            scale: 1.0,
            decimals: None,
            higher_is_better: sweeps::higher_is_better(name),
        }
    }

    /// Without fixed decimals, `value` gets the digits that show four of `size`.
    pub(crate) fn number(&self, value: f64, size: f64) -> String {
        let text = match self.decimals {
            Some(decimals) => format!("{:.decimals$}", value * self.scale),
            None if size == 0.0 => "0".to_owned(),
            None if (1e-3..1e9).contains(&size) => {
                format!("{value:.*}", (3.0 - size.log10().floor()).max(0.0) as usize)
            }
            None => format!("{value:.3e}"),
        };
        match text.strip_prefix('-') {
            Some(digits) if is_zero(digits) => digits.to_owned(),
            _ => text,
        }
    }

    /// A value that stands alone.
    pub fn plain(&self, value: f64) -> String {
        self.number(value, value.abs())
    }

    /// As [`Self::number`], with a plus if it is positive.
    pub(crate) fn signed(&self, value: f64, size: f64) -> String {
        let text = self.number(value, size);
        if value > 0.0 && !is_zero(&text) {
            format!("+{text}")
        } else {
            text
        }
    }

    /// Its name, with its scale.
    pub(crate) fn caption(&self) -> String {
        match self.scale == 1.0 {
            true => self.name.clone(),
            false => format!("{} × {}", self.name, self.scale),
        }
    }
}

/// What rounds to nothing has no sign.
fn is_zero(digits: &str) -> bool {
    digits.parse() == Ok(0.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_numbers_keep_four_digits() {
        let metric = Metric::named("x");
        let shown = [0.5, 123.456, 54321.0, 2.5e-7, 0.0].map(|value| metric.number(value, value));
        assert_eq!(shown, ["0.5000", "123.5", "54321", "2.500e-7", "0"]);
    }

    #[test]
    fn what_rounds_to_zero_has_no_sign() {
        let shown = [-1e-9, 1e-9, 0.5, -0.5].map(|value| Metric::named("x").signed(value, 1.0));
        assert_eq!(shown, ["0.000", "0.000", "+0.500", "-0.500"]);
    }

    #[test]
    fn only_a_plain_name_gives_a_direction() {
        let names = ["val/Loss", "acc_test", "loss_scale", "acc_drop", "score"];
        let found = names.map(|name| Metric::named(name).higher_is_better);
        assert_eq!(found, [Some(false), Some(true), None, None, None]);
    }
}
