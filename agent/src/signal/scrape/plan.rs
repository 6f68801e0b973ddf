//! Binds series to the fields of a sample, and reads them.

use std::{borrow::Cow, collections::HashMap, ptr, time::Duration};

use super::{
    catalog::{self, CatalogEntry, Role},
    detect::{self, KnownPool},
    response::{Response, Series},
    selectors::{MetricSelectors, get_pair_names},
    suggest::create_no_match_error,
    totals::Totals,
};
use crate::{
    config::selector::{Aggregation, Metric, Query, Selector, TimeUnit},
    signal::{
        sample::{Pool, Sample},
        source::SourceError,
    },
};

pub struct Plan {
    /// The software that is being read, if it is in the catalog.
    entry: Option<&'static CatalogEntry>,
    /// For each role, the first binding that matches a series is read.
    bindings: Vec<MetricBinding>,
}

struct MetricBinding {
    role: Role,
    query: Query,
    aggregation: Option<Aggregation>,
    unit: Option<TimeUnit>,
}

impl Plan {
    /// Named selectors are bound first. The remaining roles come from the detected pool, or from
    /// the catalog entry that lists a named metric.
    pub fn new(selectors: &MetricSelectors, response: &Response) -> Result<Self, SourceError> {
        let mut bindings = Vec::new();
        let (mut depth_pool, mut wait_pool) = (None, None);
        if let Some(selector) = &selectors.depth {
            let (query, name) = resolve_selector(selector, response)?;
            let role = catalog::find_metric(&name).map(|it| it.1).filter(|it| it.is_queue_length());
            depth_pool = find_known_pool(&name, selector);
            bindings.push(MetricBinding::new(role.unwrap_or(Role::Depth), query, selector, None)?);
        }
        if let Some(selector) = &selectors.wait {
            wait_pool = find_known_pool(&bind_wait(selector, response, &mut bindings)?, selector);
        }
        if let Some(selector) = &selectors.completed {
            let (query, _) = resolve_selector(selector, response)?;
            bindings.push(MetricBinding::new(Role::Completed, query, selector, None)?);
        }
        let detected = selectors.pool_filter.as_ref().map(|it| detect::detect_pool(it, response));
        let pool = detected.transpose()?.or(depth_pool).or(wait_pool.clone());
        let depth_pool = pool.as_ref().filter(|_| selectors.depth.is_none());
        let wait_pool = if selectors.wait.is_some() { &wait_pool } else { &pool };

        let bound_roles: Vec<_> = bindings.iter().map(|binding| binding.role).collect();
        for (pool, is_queue_length) in [(depth_pool, true), (wait_pool.as_ref(), false)] {
            let Some(KnownPool { entry, matchers, aggregation }) = pool else { continue };
            for &(role, name) in entry.metrics {
                if role.is_queue_length() == is_queue_length && !bound_roles.contains(&role) {
                    let query = Query::from_name(name, matchers);
                    let unit = TimeUnit::from_metric_name(name).filter(|_| role == Role::WaitTime);
                    bindings.push(MetricBinding { role, query, aggregation: *aggregation, unit });
                }
            }
        }
        Ok(Self { entry: pool.map(|pool| pool.entry), bindings })
    }

    /// Whether `response` has any of the plan's queue metrics.
    pub fn matches_response(&self, response: &Response) -> bool {
        self.bindings.iter().any(|it| it.role != Role::Completed && response.has_series(&it.query))
    }

    /// Whether detection now finds one pool of another system. Npgsql, for example, exports its
    /// gauge only after a request has queued, when the .NET thread pool is already being read.
    pub fn is_superseded(&self, selectors: &MetricSelectors, response: &Response) -> bool {
        let Some((filter, entry)) = selectors.pool_filter.as_ref().zip(self.entry) else {
            return false;
        };
        detect::find_first_entry(filter, response).ok().flatten().is_some_and(|found| {
            !ptr::eq(found.pool.entry, entry) && found.into_single_pool(filter).is_ok()
        })
    }

    /// Returns the sample, and one line that names the metrics that it came from.
    pub fn read_sample(
        &self,
        response: &Response,
        totals: &mut Totals,
    ) -> Result<(Sample, String), SourceError> {
        let (mut values, mut descriptions) = (HashMap::new(), Vec::new());
        for (index, binding) in self.bindings.iter().enumerate() {
            let series = response.select_series(&binding.query)?;
            let has_fallback = self.bindings[index + 1..].iter().any(|it| it.role == binding.role);
            if !(values.contains_key(&binding.role) || series.is_empty() && has_fallback) {
                values.insert(binding.role, binding.read_value(&series, totals));
                descriptions.extend(binding.describe_query(series.len()));
            }
        }
        let get_value = |role| values.get(&role).copied().flatten();
        let get_duration = |role| Duration::try_from_secs_f64(get_value(role)?).ok();
        let pool = get_value(Role::InUse).zip(get_value(Role::PoolSize));
        let sample = Sample {
            depth: get_value(Role::Depth),
            wait: get_duration(Role::Wait),
            waited: get_duration(Role::WaitTime),
            waits_ended: get_value(Role::WaitsEnded),
            waits_begun: get_value(Role::WaitsBegun),
            pool: pool.map(|(in_use, size)| Pool { in_use, size }),
            completed: get_value(Role::Completed),
        };
        let prefix = self.entry.map(|entry| format!("{}: ", entry.system)).unwrap_or_default();
        Ok((sample, prefix + &descriptions.join(", ")))
    }
}

/// Returns the query for the metric as named, or with the `_total` suffix of an OpenMetrics
/// counter, and the name of its first series.
fn resolve_selector(
    selector: &Selector,
    response: &Response,
) -> Result<(Query, String), SourceError> {
    let mut queries = vec![selector.query.clone()];
    if let Query::Metric(Metric { name, matchers }) = &selector.query {
        queries.push(Query::from_name(&format!("{name}_total"), matchers));
    }
    for query in queries {
        if let Some(series) = response.select_series(&query)?.first() {
            return Ok((query, series.name.clone()));
        }
    }
    Err(create_no_match_error(&selector.query, response))
}

/// Appends the bindings of a wait selector, and returns the name of the metric that has the time.
fn bind_wait(
    selector: &Selector,
    response: &Response,
    bindings: &mut Vec<MetricBinding>,
) -> Result<String, SourceError> {
    // A `_sum` and `_count` pair is preferred, because a summary's quantiles lag by minutes.
    let mut pair = None;
    if let Query::Metric(Metric { name, matchers }) = &selector.query {
        let names = get_pair_names(name);
        let queries = names.each_ref().map(|name| Query::from_name(name, matchers));
        pair = queries.iter().all(|query| response.has_series(query)).then_some((queries, names));
    }
    let ((query, name), count_query) = match pair {
        Some(([sum, count], [name, _])) => ((sum, name), Some(count)),
        None => (resolve_selector(selector, response)?, None),
    };
    // There is no default unit: reading milliseconds as seconds would shed a healthy service.
    let unit = selector.unit.or(TimeUnit::from_metric_name(&name)).ok_or_else(|| {
        SourceError::new_misconfigured(format!(
            "the name of {query} has no unit; end --wait-metric with one, such as `in s` or `in ms`"
        ))
    })?;
    let is_total = name.ends_with("_total")
        || name.ends_with("_sum")
        || response.is_counter(&name)
        || catalog::find_metric(&name).is_some_and(|(_, role)| role == Role::WaitTime);
    let role = if is_total { Role::WaitTime } else { Role::Wait };
    bindings.push(MetricBinding::new(role, query, selector, Some(unit))?);
    if let Some(query) = count_query {
        bindings.push(MetricBinding::new(Role::WaitsEnded, query, selector, None)?);
    }
    Ok(name)
}

fn find_known_pool(name: &str, selector: &Selector) -> Option<KnownPool> {
    let (entry, _) = catalog::find_metric(name)?;
    let matchers = selector.query.get_matchers().to_vec();
    Some(KnownPool { entry, matchers, aggregation: selector.aggregation })
}

impl MetricBinding {
    fn new(
        role: Role,
        query: Query,
        selector: &Selector,
        unit: Option<TimeUnit>,
    ) -> Result<Self, SourceError> {
        if role.is_total() && selector.aggregation == Some(Aggregation::Max) {
            return Err(SourceError::new_misconfigured(format!(
                "{query} is a running total, which has no useful max(); \
                 use sum() or select one series"
            )));
        }
        Ok(Self { role, query, aggregation: selector.aggregation, unit })
    }

    fn get_aggregation(&self) -> Aggregation {
        match self.role {
            Role::Depth => self.aggregation.unwrap_or(Aggregation::Sum),
            Role::Wait => self.aggregation.unwrap_or(Aggregation::Max),
            _ => Aggregation::Sum,
        }
    }

    fn read_value(&self, series: &[Cow<Series>], totals: &mut Totals) -> Option<f64> {
        let values = series.iter().map(|series| {
            // In `database/sql`, a maximum of 0 means that the pool is unlimited.
            let is_unlimited = self.role == Role::PoolSize && series.value == 0.0;
            let is_known = (0.0..=u64::MAX as f64).contains(&series.value) && !is_unlimited;
            is_known.then(|| series.value / self.unit.map_or(1.0, |unit| unit.per_second))
        });
        if self.role.is_total() {
            let known = series.iter().zip(values).filter_map(|(it, value)| Some((it.id, value?)));
            return totals.update_total(self.role, known);
        }
        // As in PromQL, an unknown value makes a sum unknown, and a maximum skips it.
        match self.get_aggregation() {
            Aggregation::Sum => values.reduce(|a, b| Some(a? + b?)).flatten(),
            Aggregation::Max => values.flatten().reduce(f64::max),
        }
    }

    fn describe_query(&self, series_count: usize) -> Option<String> {
        (series_count > 0).then(|| match self.role {
            Role::AcceptQueue => {
                "nothing from its listen queue; the agent reads only the protected port's own accept queue".into()
            }
            _ => {
                let aggregation = (series_count > 1).then(|| self.get_aggregation());
                Selector { query: self.query.clone(), aggregation, unit: None }.to_string()
            }
        })
    }
}
