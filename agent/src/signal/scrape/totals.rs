//! Builds monotonic totals from counters that reset, appear and disappear.

use std::collections::HashMap;

use super::catalog::Role;

#[derive(Default)]
pub struct Totals(HashMap<Role, Total>);

struct Total {
    sum: f64,
    /// The value of each series in the last response, so the series limit also bounds this map.
    last_values: HashMap<u64, f64>,
}

impl Totals {
    /// Adds each series' increase since the last response. Returns `None` if `series` is empty.
    ///
    /// A series that is new or has decreased adds nothing: its value accumulated over an unknown
    /// interval, and adding it at once would look like a spike in wait time.
    pub fn update_total(
        &mut self,
        role: Role,
        series: impl Iterator<Item = (u64, f64)>,
    ) -> Option<f64> {
        let values: HashMap<_, _> = series.collect();
        let total = self.0.entry(role).or_insert_with(|| Total {
            sum: values.values().fold(0.0, |sum, value| sum + value),
            last_values: HashMap::new(),
        });
        for (id, value) in &values {
            if let Some(last) = total.last_values.get(id) {
                total.sum += (value - last).max(0.0);
            }
        }
        total.last_values = values;
        (!total.last_values.is_empty()).then_some(total.sum)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counter_resets_and_new_series_add_nothing() {
        let mut totals = Totals::default();
        let mut update_total =
            |series: &[(u64, f64)]| totals.update_total(Role::WaitTime, series.iter().copied());
        assert_eq!(update_total(&[(1, 100.0)]), Some(100.0));
        assert_eq!(update_total(&[(1, 101.0), (2, 5000.0)]), Some(101.0));
        assert_eq!(update_total(&[(1, 40.0), (2, 5002.0)]), Some(103.0));
        assert_eq!(update_total(&[(1, 41.0)]), Some(104.0));
        assert_eq!(update_total(&[]), None);
        assert_eq!(update_total(&[(1, 900.0), (2, 9000.0)]), Some(104.0));
        assert_eq!(update_total(&[(1, 901.0), (2, 9001.0)]), Some(106.0));
    }
}
