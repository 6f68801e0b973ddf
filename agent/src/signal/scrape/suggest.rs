//! Builds the selectors that error messages suggest. Each one can be pasted between a shell's
//! single quotes, matches the series that it was built from, and contains no secret.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    iter,
};

use super::response::{Response, Series};
use crate::{
    config::{
        redact::{MAX_LIST_ITEMS, MAX_TEXT_BYTES, is_secret_label, is_secret_name},
        selector::{Matcher, Query, Selector, format_selector},
    },
    signal::source::{ErrorKind, SourceError},
};

pub type LabelSet<'a> = BTreeMap<Cow<'a, str>, Cow<'a, str>>;

/// The connection string keys whose values may be printed.
const PUBLIC_KEYS: [&str; 6] = ["database", "dbname", "host", "server", "port", "application name"];
/// The length of the prefix and suffix by which a long label value is matched.
const AFFIX_BYTES: usize = 48;
/// The minimum Sørensen–Dice coefficient of a suggested name.
const MIN_SIMILARITY: f64 = 0.4;
const MAX_SUGGESTIONS: usize = 4;

/// Returns a selector that matches `pool` and no other member of `pools`, or `None` if the pools
/// differ only in text that cannot be printed. `filter` holds the operator's own matchers.
pub fn suggest_pool(
    name: &str,
    pool: &LabelSet,
    pools: &BTreeSet<LabelSet>,
    filter: &[Matcher],
) -> Option<String> {
    let mut matchers = Vec::new();
    // The pools that `filter` rejected are not in `pools`, so use every label to exclude them.
    if !filter.is_empty() {
        matchers = list_pool_matchers(pool);
        let extra = filter.iter().filter(|it| !is_secret_label(&it.label, &it.value));
        matchers.extend(extra.filter(|it| !matchers.contains(it)).cloned().collect::<Vec<_>>());
    }
    let is_match = |matcher: &Matcher, labels: &LabelSet| {
        matcher.matches_value(labels.get(&*matcher.label).map_or("", |value| value))
    };
    // Greedy set cover: add one matcher for each pool that is not yet excluded.
    let own_matchers = list_pool_matchers(pool);
    for other in pools.iter().filter(|other| *other != pool) {
        if matchers.iter().all(|matcher| is_match(matcher, other)) {
            let negations = list_pool_matchers(other).into_iter().map(Matcher::into_negated);
            let mut options = own_matchers.iter().cloned().chain(negations);
            let matcher = options.find(|it| is_match(it, pool) && !is_match(it, other));
            matchers.push(matcher.filter(|_| matchers.len() < 2 * MAX_LIST_ITEMS)?);
        }
    }
    Some(format_unredacted(name, &matchers))
}

fn list_pool_matchers(labels: &LabelSet) -> Vec<Matcher> {
    labels.iter().flat_map(|(label, value)| list_label_matchers(label, value)).collect()
}

/// Lists matchers that accept `value` and are safe to print.
fn list_label_matchers(label: &str, value: &str) -> Vec<Matcher> {
    let escape = regex_lite::escape;
    let patterns = if is_secret_name(label) || label.len() > MAX_TEXT_BYTES {
        Vec::new()
    } else if is_secret_label(label, value) {
        let fields = list_public_fields(value).into_iter().filter(|it| it.len() <= MAX_TEXT_BYTES);
        fields.map(|field| format!(".*{}([;?].*)?", escape(field))).collect()
    } else if value.len() > MAX_TEXT_BYTES {
        let prefix = &value[..value.floor_char_boundary(AFFIX_BYTES)];
        let suffix = &value[value.ceil_char_boundary(value.len() - AFFIX_BYTES)..];
        vec![format!("{}.*", escape(prefix)), format!(".*{}", escape(suffix))]
    } else {
        return vec![Matcher::from_value(label, value)];
    };
    patterns.iter().map(|pattern| Matcher::from_pattern(label, pattern)).collect()
}

/// Extracts `Database=shop` from `Database=shop;Password=x`, or `@db/shop` from `app:x@db/shop`.
fn list_public_fields(connection_string: &str) -> Vec<&str> {
    // A quoted password may contain a separator.
    if connection_string.contains(['"', '\'', '{']) {
        return Vec::new();
    }
    let url = connection_string.split('?').next().unwrap_or_default();
    if !url.contains('=') && connection_string.matches('@').count() == 1 {
        return url.find('@').map(|index| &url[index..]).into_iter().collect();
    }
    let is_public = |field: &&str| {
        field.split_once('=').is_some_and(|(key, value)| {
            PUBLIC_KEYS.contains(&&*key.trim().to_lowercase()) && !is_secret_label(key, value)
        })
    };
    connection_string.split(';').filter(is_public).collect()
}

fn format_unredacted(name: &str, matchers: &[Matcher]) -> String {
    format_selector(name, matchers.iter().map(|matcher| matcher.format_with(&matcher.value)))
}

/// Reports that `query` matched nothing, with the most similar series or names in `response`.
pub fn create_no_match_error(query: &Query, response: &Response) -> SourceError {
    let mut suggestions = match (response, query) {
        (Response::Json(document), Query::Path(path)) => {
            rank_names(&path.to_string(), document.list_paths())
        }
        (Response::Exposition(exposition), Query::Metric(_) | Query::Labels(_)) => {
            let name = if let Query::Metric(metric) = query { &*metric.name } else { "" };
            let format_series = |series: &Series| {
                let matchers = list_pool_matchers(&series.iter_labels().collect());
                format_unredacted(&series.name, &matchers[..matchers.len().min(MAX_LIST_ITEMS)])
            };
            let rejected = exposition.rejected_series.iter().filter(|it| it.name.starts_with(name));
            let rejected: Vec<_> = rejected.map(format_series).collect();
            if rejected.is_empty() {
                let names = rank_names(name, exposition.other_names.iter().cloned());
                names.iter().map(|name| format_selector(name, iter::empty())).collect()
            } else {
                rejected
            }
        }
        _ => Vec::new(),
    };
    suggestions.dedup();
    suggestions.truncate(MAX_SUGGESTIONS);
    suggestions.retain(|selector| selector.parse::<Selector>().is_ok());
    let hint = match suggestions.join("', '") {
        list if list.is_empty() => list,
        list => format!(" (the nearest: '{list}')"),
    };
    let message = format!("{query} matches nothing{hint}; correct the selector");
    SourceError { kind: ErrorKind::NoMatch, message }
}

/// Returns the `names` that are similar to `target`, most similar first.
fn rank_names(target: &str, names: impl IntoIterator<Item = String>) -> Vec<String> {
    let mut scored: Vec<_> = (names.into_iter())
        .map(|name| (strsim::sorensen_dice(target, &name), name))
        .filter(|(score, _)| *score >= MIN_SIMILARITY)
        .collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0).then_with(|| a.1.cmp(&b.1)));
    scored.into_iter().map(|(_, name)| name).collect()
}
