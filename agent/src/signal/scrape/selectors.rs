//! The operator's selectors, validated against each other.

use anyhow::ensure;

use super::{
    catalog::{self, CATALOG, RESET_ON_READ},
    response::Format,
};
use crate::config::{
    SourceSettings,
    selector::{Aggregation, Matcher, Metric, Query, Selector, SelectorText},
};

pub struct MetricSelectors {
    /// Each of these three names a metric or a JSONPath.
    pub depth: Option<Selector>,
    pub wait: Option<Selector>,
    pub completed: Option<Selector>,
    /// `Some` if a pool must be detected.
    pub pool_filter: Option<PoolFilter>,
    /// The format that the selectors require, if there are any.
    pub format: Option<Format>,
}

/// The restrictions that selectors without a metric name put on detection.
#[derive(Default)]
pub struct PoolFilter {
    pub matchers: Vec<Matcher>,
    /// If set, several pools of one system may match.
    pub aggregation: Option<Aggregation>,
}

impl MetricSelectors {
    pub fn new(settings: &SourceSettings) -> anyhow::Result<Self> {
        let [mut depth, mut wait, completed] =
            [&settings.depth_metric, &settings.wait_metric, &settings.completed_metric]
                .map(|text| text.as_ref().map(SelectorText::to_selector));
        let is_unnamed = |selector: &Selector| matches!(selector.query, Query::Labels(_));
        let get_format = |selector: &Selector| match selector.query {
            Query::Path(_) => Format::Json,
            _ => Format::Prometheus,
        };
        let all = || depth.iter().chain(&wait).chain(&completed);
        let format = all().next().map(get_format);
        ensure!(
            all().all(|selector| Some(get_format(selector)) == format),
            "one endpoint cannot serve both a JSONPath and a metric name; use one kind of selector"
        );
        ensure!(
            depth.iter().chain(&completed).all(|selector| selector.unit.is_none()),
            "--depth-metric and --completed-metric are counts; give a unit only to --wait-metric"
        );
        ensure!(
            !all().any(|selector| is_unnamed(selector) && selector.unit.is_some()),
            "a detected metric has a known unit; remove the unit, or name the metric"
        );
        ensure!(
            !completed.as_ref().is_some_and(is_unnamed),
            "--completed-metric is never detected; put the metric's name before the braces"
        );

        let mut pool_filter = (depth.is_none() && wait.is_none()).then(PoolFilter::default);
        for slot in [&mut depth, &mut wait] {
            if let Some(selector) = slot.take_if(|selector| is_unnamed(selector)) {
                let filter = pool_filter.get_or_insert_default();
                filter.matchers.extend_from_slice(selector.query.get_matchers());
                filter.aggregation = filter.aggregation.or(selector.aggregation);
            }
        }
        Ok(Self { depth, wait, completed, pool_filter, format })
    }

    pub fn has_named_metric(&self) -> bool {
        self.completed.is_some() || !self.is_automatic()
    }

    /// Whether detection alone chooses the queue metrics.
    pub fn is_automatic(&self) -> bool {
        self.depth.is_none() && self.wait.is_none()
    }

    /// Lists every metric that a plan for these selectors could read.
    pub fn list_candidates(&self) -> Vec<Metric> {
        let mut queries = Vec::new();
        for selector in self.depth.iter().chain(&self.wait).chain(&self.completed) {
            let Query::Metric(Metric { name, matchers }) = &selector.query else { continue };
            let [sum, count] = get_pair_names(name);
            for name in [name, &sum, &count, &format!("{name}_total")] {
                queries.push(Query::from_name(name, matchers));
                let related = catalog::find_metric(name).into_iter().flat_map(|it| it.0.metrics);
                queries.extend(related.map(|(_, name)| Query::from_name(name, matchers)));
            }
        }
        if let Some(filter) = &self.pool_filter {
            let metrics = CATALOG.iter().flat_map(|entry| entry.metrics);
            queries.extend(metrics.map(|(_, name)| Query::from_name(name, &filter.matchers)));
            queries.extend(RESET_ON_READ.map(|name| Query::from_name(name, &[])));
        }
        let mut candidates = Vec::new();
        for query in queries {
            match query {
                Query::Metric(metric) if !candidates.contains(&metric) => candidates.push(metric),
                _ => {}
            }
        }
        candidates
    }
}

/// Returns the `_sum` and `_count` names of a summary or histogram, given either one or the base.
pub fn get_pair_names(name: &str) -> [String; 2] {
    let base = name.strip_suffix("_sum").or(name.strip_suffix("_count")).unwrap_or(name);
    [format!("{base}_sum"), format!("{base}_count")]
}
