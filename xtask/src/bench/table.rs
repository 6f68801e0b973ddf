//! A case's results over all rounds, as medians and ranges.

use std::fmt;

use super::measurements::{Column, Measurements};
use super::plot::Point;

pub struct Table {
    rows: Vec<Results>,
}

struct Results {
    label: String,
    rounds: Vec<Measurements>,
    failures: usize,
}

impl Table {
    pub fn new(labels: impl Iterator<Item = String>) -> Self {
        let create_row = |label| Results { label, rounds: Vec::new(), failures: 0 };
        Self { rows: labels.map(create_row).collect() }
    }

    /// Adds one round of the row `label`. `None` records a failure.
    pub fn add_round(&mut self, label: &str, measurements: Option<Measurements>) {
        let index = self.find_row(label);
        match measurements {
            Some(measurements) => self.rows[index].rounds.push(measurements),
            None => self.rows[index].failures += 1,
        }
    }

    pub fn count_failures(&self) -> usize {
        self.rows.iter().map(|row| row.failures).sum()
    }

    pub fn get_median(&self, label: &str, column: &str) -> f64 {
        get_median(self.rows[self.find_row(label)].list_values(column))
    }

    /// Prints the ratio of the median of the row `label` to the largest median among `others`.
    pub fn print_comparison(&self, column: &str, label: &str, others: &[impl AsRef<str>]) {
        let medians = others.iter().map(AsRef::as_ref);
        let medians = medians.map(|other| (other, self.get_median(other, column)));
        let best = medians.max_by(|a, b| a.1.total_cmp(&b.1));
        let (other, other_median) = best.expect("`others` is empty");
        let own_median = self.get_median(label, column);
        match other_median > 0.0 {
            true => {
                println!("- {column}: *{label}* is {:.2}× *{other}*", own_median / other_median)
            }
            false => println!("- {column}: *{label}* has {own_median:.0}, and *{other}* none"),
        }
    }

    /// Returns the timeline of the row's first round.
    pub fn get_timeline(&self, label: &str) -> Vec<Point> {
        self.rows[self.find_row(label)].rounds[0].timeline.clone()
    }

    fn find_row(&self, label: &str) -> usize {
        let index = self.rows.iter().position(|row| row.label == label);
        index.unwrap_or_else(|| panic!("the table has no row `{label}`"))
    }

    fn list_columns(&self) -> Vec<Column> {
        let mut columns = Vec::new();
        let rounds = self.rows.iter().flat_map(|row| &row.rounds);
        for (column, _) in rounds.flat_map(|measurements| &measurements.values) {
            if !columns.contains(column) {
                columns.push(*column);
            }
        }
        columns
    }
}

impl Results {
    fn list_values(&self, column: &str) -> Vec<f64> {
        let all = self.rounds.iter().flat_map(|measurements| &measurements.values);
        let named = all.filter(|(key, _)| key.name == column);
        named.map(|&(_, value)| value).collect()
    }

    /// Formats the median, followed by the minimum and maximum if they differ.
    fn format_cell(&self, column: Column) -> String {
        let values = self.list_values(column.name);
        let find_extreme = |pick| values.iter().copied().reduce(pick);
        let (Some(minimum), Some(maximum)) =
            (find_extreme(f64::min as fn(_, _) -> _), find_extreme(f64::max))
        else {
            return String::new();
        };
        let [minimum, median_value, maximum] =
            [minimum, get_median(values), maximum].map(|value| column.unit.format_value(value));
        match minimum == maximum {
            true => median_value,
            false => format!("{median_value} ({minimum}–{maximum})"),
        }
    }
}

pub fn get_median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    match values.len() {
        0 => f64::NAN,
        count => values[(count - 1) / 2].midpoint(values[count / 2]),
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let columns = self.list_columns();
        write!(f, "| |")?;
        for column in &columns {
            write!(f, " {} ({}) |", column.name, column.unit.get_symbol())?;
        }
        writeln!(f, "\n|---|{}", "--:|".repeat(columns.len()))?;
        for row in &self.rows {
            match row.failures {
                0 => write!(f, "| {} |", row.label)?,
                failures => write!(f, "| {} (**{failures} failed**) |", row.label)?,
            }
            for &column in &columns {
                write!(f, " {} |", row.format_cell(column))?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn table_shows_medians_ranges_and_failures() {
        let mut table = Table::new(["a".into(), "b".into()].into_iter());
        for ratio in [0.9, 0.2, 0.5] {
            table.add_round("a", Some(Measurements::new().add_ratio("shed", ratio)));
        }
        table.add_round("b", None);
        let expected = "| | shed (%) |\n|---|--:|\n\
                        | a | 50.0 (20.0–90.0) |\n| b (**1 failed**) |  |\n";
        assert_eq!(table.to_string(), expected);
    }
}
