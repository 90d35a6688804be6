//! Medians and spread, which a few disturbed samples do not move.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Summary {
    pub median: f64,
    /// The first and the third quartile.
    pub quartiles: [f64; 2],
}

impl Summary {
    /// Summarises the finite values, if there are any.
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut values = Vec::from_iter(values.into_iter().filter(|value| value.is_finite()));
        values.sort_by(f64::total_cmp);
        let last = values.len().checked_sub(1)?;
        let quantile = |fraction: f64| {
            let place = fraction * last as f64;
            let below = values[place.floor() as usize];
            let above = values[place.ceil() as usize];
            below + (above - below) * place.fract()
        };
        Some(Self { median: quantile(0.5), quartiles: [quantile(0.25), quantile(0.75)] })
    }

    /// Half the interquartile range, as a fraction of the median.
    pub fn spread(self) -> f64 {
        let [low, high] = self.quartiles;
        if self.median == 0.0 { 0.0 } else { (high - low) / 2.0 / self.median.abs() }
    }
}

/// Formats a number with three significant digits. A number of 1,000 or more keeps all its digits
/// before the decimal point.
pub fn figure(value: f64) -> String {
    let rounded: f64 = format!("{value:.2e}").parse().unwrap_or(value);
    let magnitude = if rounded == 0.0 { 2.0 } else { rounded.abs().log10().floor() };
    format!("{value:.*}", (2.0 - magnitude).max(0.0) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outlier_moves_neither_median_nor_spread() {
        let summary = Summary::of([11.0, 1e9, 9.0, 10.0, 8.0]).unwrap();
        assert_eq!(summary, Summary { median: 10.0, quartiles: [9.0, 11.0] });
        assert_eq!(summary.spread(), 0.1);
    }

    #[test]
    fn an_even_count_is_interpolated() {
        assert_eq!(Summary::of([4.0, 2.0]), Some(Summary { median: 3.0, quartiles: [2.5, 3.5] }));
    }

    #[test]
    fn only_finite_values_count() {
        assert_eq!(Summary::of([f64::NAN, f64::INFINITY]), None);
        assert_eq!(Summary::of([f64::NAN, 0.0]).map(Summary::spread), Some(0.0));
    }

    #[test]
    fn figures_have_three_digits() {
        let figures = [0.0, 0.000012345, 0.9996, 31.44, -2.5, 45678.9].map(figure);
        assert_eq!(figures, ["0", "0.0000123", "1.00", "31.4", "-2.50", "45679"]);
    }
}
