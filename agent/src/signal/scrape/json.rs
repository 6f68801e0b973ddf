//! Selects numbers from a JSON body by JSONPath.

use std::collections::BTreeSet;

use serde_json::Value;
use serde_json_path::{JsonPath, PathElement};

use super::response::{Series, check_series_limits};
use crate::{config::selector::quote_string, signal::source::SourceError};

/// Unlike an exposition, a JSON body is buffered whole.
const MAX_BODY_BYTES: usize = 1 << 20;
/// A parsed value takes many times more memory than its text.
const MAX_VALUES: usize = 20_000;

pub fn append_chunk(body: &mut Vec<u8>, chunk: &[u8]) -> Result<(), SourceError> {
    if body.len() + chunk.len() > MAX_BODY_BYTES {
        return Err(create_size_error());
    }
    body.extend_from_slice(chunk);
    Ok(())
}

fn create_size_error() -> SourceError {
    SourceError::new_transient(format!(
        "its JSON exceeds {} MiB or about {MAX_VALUES} values; use an endpoint that sends less",
        MAX_BODY_BYTES >> 20
    ))
}

pub struct JsonDocument(Value);

impl JsonDocument {
    pub fn from_body(body: &[u8]) -> Result<Self, SourceError> {
        // An upper bound on the value count, computed before allocating. An object counts as 8,
        // because the smallest map allocates a whole B-tree node.
        let get_weight = |byte: &u8| match byte {
            b'{' => 8,
            b'[' => 2,
            b',' => 1,
            _ => 0,
        };
        if body.iter().map(get_weight).sum::<usize>() > MAX_VALUES {
            return Err(create_size_error());
        }
        // serde_json's errors give a position and never quote the body.
        serde_json::from_slice(body).map(Self).map_err(|error| {
            SourceError::new_transient(format!(
                "its JSON is malformed ({error}); check the endpoint"
            ))
        })
    }

    /// Selects numbers, numeric strings, and nulls, which are present but unknown.
    pub fn select_series(&self, path: &JsonPath) -> Result<Vec<Series>, SourceError> {
        check_series_limits(path.query(&self.0).len(), 0)?;
        let (mut series, mut name_bytes) = (Vec::new(), 0);
        for node in path.query_located(&self.0) {
            let value = match node.node() {
                Value::Number(number) => number.as_f64(),
                Value::String(text) => text.trim().parse().ok(),
                Value::Null => Some(f64::NAN),
                _ => None,
            };
            let Some(value) = value else { continue };
            let name = node.location().iter().fold("$".into(), append_segment);
            name_bytes += name.len();
            check_series_limits(0, name_bytes)?;
            series.push(Series::new(name, "", node.location().to_json_pointer(), value));
        }
        Ok(series)
    }

    /// Lists the paths of the numbers, for suggestions.
    pub fn list_paths(&self) -> BTreeSet<String> {
        let mut paths = BTreeSet::new();
        collect_paths(&self.0, "$".into(), &mut paths);
        paths
    }
}

/// Extends a path in the normalized form that the catalog uses.
fn append_segment(path: String, element: &PathElement) -> String {
    let is_identifier = |key: &str| {
        key.starts_with(|c: char| !c.is_ascii_digit())
            && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    match element {
        PathElement::Index(_) => path + "[*]",
        PathElement::Name(key) if is_identifier(key) => path + "." + key,
        PathElement::Name(key) => format!("{path}[{}]", quote_string(key)),
    }
}

fn collect_paths(value: &Value, path: String, paths: &mut BTreeSet<String>) {
    const MAX_PATH_BYTES: usize = 128;
    const MAX_PATHS: usize = 4096;
    // A key with one of these characters may be a connection string, which must not be printed.
    if path.len() > MAX_PATH_BYTES || paths.len() == MAX_PATHS || path.contains(['=', '@', ':']) {
        return;
    }
    let mut visit_child =
        |element, child| collect_paths(child, append_segment(path.clone(), &element), paths);
    match value {
        Value::Array(items) => items.iter().for_each(|it| visit_child(PathElement::Index(0), it)),
        Value::Object(map) => {
            map.iter().for_each(|(key, it)| visit_child(PathElement::Name(key), it))
        }
        Value::Number(_) => drop(paths.insert(path)),
        _ => {}
    }
}
