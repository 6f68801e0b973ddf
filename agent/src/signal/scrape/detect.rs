//! Finds the catalog entry of highest precedence in a response, and its one pool.

use std::{borrow::Cow, collections::BTreeSet};

use super::{
    catalog::{CATALOG, CatalogEntry, RESET_ON_READ, Role},
    response::{Response, Series},
    selectors::PoolFilter,
    suggest::{self, LabelSet},
};
use crate::{
    config::{
        redact::MAX_LIST_ITEMS,
        selector::{Aggregation, Matcher, Query},
    },
    signal::source::{ErrorKind, SourceError},
};

/// A catalog entry, restricted to the series of one pool.
#[derive(Clone)]
pub struct KnownPool {
    pub entry: &'static CatalogEntry,
    pub matchers: Vec<Matcher>,
    pub aggregation: Option<Aggregation>,
}

/// The series that show that a catalog entry's system is present.
pub struct EntryMatch<'a> {
    pub pool: KnownPool,
    role: Role,
    name: &'static str,
    series: Vec<Cow<'a, Series>>,
}

pub fn find_first_entry<'a>(
    filter: &PoolFilter,
    response: &'a Response,
) -> Result<Option<EntryMatch<'a>>, SourceError> {
    for entry in CATALOG {
        let mut matchers = filter.matchers.clone();
        let excluded = entry.excluded_pool.map(|(label, value)| Matcher::from_value(label, value));
        matchers.extend(excluded.map(Matcher::into_negated));
        // Some services export only the wait time.
        let is_primary = |role: Role| role.is_queue_length() || role == Role::WaitTime;
        for &(role, name) in entry.metrics.iter().filter(|metric| is_primary(metric.0)) {
            let series = response.select_series(&Query::from_name(name, &matchers))?;
            if !series.is_empty() {
                let pool = KnownPool { entry, matchers, aggregation: filter.aggregation };
                return Ok(Some(EntryMatch { pool, role, name, series }));
            }
        }
    }
    Ok(None)
}

pub fn detect_pool(filter: &PoolFilter, response: &Response) -> Result<KnownPool, SourceError> {
    match find_first_entry(filter, response)? {
        Some(found) => found.into_single_pool(filter),
        None if filter.matchers.is_empty() => Err(SourceError {
            kind: ErrorKind::NoMatch,
            message: "it has no known queue or pool; name one with --depth-metric or --wait-metric"
                .to_owned(),
        }),
        None => {
            Err(suggest::create_no_match_error(&Query::Labels(filter.matchers.clone()), response))
        }
    }
}

impl EntryMatch<'_> {
    fn get_flag(&self) -> &'static str {
        if self.role.is_queue_length() { "--depth-metric" } else { "--wait-metric" }
    }

    /// Fails with a selector for each pool if there are several.
    pub fn into_single_pool(mut self, filter: &PoolFilter) -> Result<KnownPool, SourceError> {
        // Accept queues are not read, so their number does not matter.
        if filter.aggregation.is_some() || self.role == Role::AcceptQueue {
            return Ok(self.pool);
        }
        let is_shard = |label: &str| self.pool.entry.shard_labels.contains(&label);
        let pools: BTreeSet<LabelSet> = (self.series.iter())
            .map(|series| series.iter_labels().filter(|(label, _)| !is_shard(label)).collect())
            .collect();
        if let (1, Some(labels)) = (pools.len(), pools.first()) {
            self.pool.matchers.retain(|matcher| is_shard(&matcher.label));
            let matchers = labels.iter().map(|(label, value)| Matcher::from_value(label, value));
            self.pool.matchers.extend(matchers);
            return Ok(self.pool);
        }
        let flag = self.get_flag();
        let suggestions: Vec<_> = (pools.iter().take(MAX_LIST_ITEMS))
            .filter_map(|pool| suggest::suggest_pool(self.name, pool, &pools, &filter.matchers))
            .map(|selector| format!("{flag} '{selector}'"))
            .collect();
        let remedy = if suggestions.is_empty() {
            format!("their labels cannot be printed, so sum them with {flag} '{}'", self.name)
        } else {
            format!("choose one, such as {}", suggestions.join(", "))
        };
        Err(SourceError::new_misconfigured(format!(
            "it has several pools ({}); {remedy}",
            pools.len()
        )))
    }
}

/// Fails if the response has a statistic that the service resets whenever it is scraped.
pub fn check_reset_on_read(response: &Response) -> Result<(), SourceError> {
    let is_present = |name: &&str| response.has_series(&Query::from_name(name, &[]));
    let Some(statistic) = RESET_ON_READ.into_iter().find(is_present) else { return Ok(()) };
    let selector = match find_first_entry(&PoolFilter::default(), response)? {
        Some(found) => format!("{} '{}'", found.get_flag(), found.name),
        None => "--depth-metric or --wait-metric".to_owned(),
    };
    Err(SourceError::new_misconfigured(format!(
        "each request resets the service's own {statistic}, so scraping has stopped; \
         remove --scrape, or accept the resets by naming a metric with {selector}"
    )))
}
