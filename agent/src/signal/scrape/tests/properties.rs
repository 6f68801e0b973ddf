//! Seeded property tests of the response parsers.

use proptest::{collection::vec, prelude::*, sample::Index};

use crate::{
    config::selector::{Matcher, Metric, Query, Selector},
    signal::{
        scrape::{
            plan::Plan,
            response::{Format, Response, ResponseParser},
            selectors::MetricSelectors,
            suggest::create_no_match_error,
            totals::Totals,
        },
        test_support::create_settings,
    },
    test_support::{create_proptest_config, generate_text},
};

const EXPOSITION: &[&str] = &[
    "\nq 1\n",
    "\nq{a=\"b\"} 2\n",
    "\n# TYPE q counter\n",
    "# EOF",
    "\n",
    "\n",
    "\r",
    " ",
    "q",
    "z",
    "{",
    "}",
    "a=\"",
    "\"",
    "\\",
    ",",
    "#",
    "7",
    "NaN",
];
fn parse_body(
    format: Format,
    candidates: &[Metric],
    body: &[u8],
    splits: &[Index],
) -> Result<Response, String> {
    let mut splits: Vec<_> = splits.iter().map(|split| split.index(body.len() + 1)).collect();
    splits.extend([0, body.len()]);
    splits.sort();
    let mut parser = ResponseParser::new(format, candidates, true);
    let result = splits.windows(2).try_for_each(|it| parser.parse_chunk(&body[it[0]..it[1]]));
    result.and_then(|()| parser.into_response()).map_err(|error| error.to_string())
}

fn create_metric(matchers: Vec<Matcher>) -> Metric {
    Metric { name: "q".into(), matchers }
}

proptest! {
    #![proptest_config(create_proptest_config())]

    #[test]
    fn chunk_boundaries_do_not_change_the_result(
        body in generate_text(EXPOSITION, 30),
        noise in vec(any::<u8>(), 0..3),
        splits in vec(any::<Index>(), 1..20),
    ) {
        let body = [body.as_bytes(), &noise].concat();
        let candidates = [create_metric(Vec::new())];
        let summarize_body = |splits| {
            let response = parse_body(Format::Prometheus, &candidates, &body, splits)?;
            let series = response.select_series(&Query::from_name("q", &[])).unwrap();
            let hint = create_no_match_error(&Query::from_name("zz", &[]), &response);
            Ok::<_, String>(format!("{series:?} {} {hint}", response.is_counter("q")))
        };
        prop_assert_eq!(summarize_body(&splits), summarize_body(&[]));
    }

    #[test]
    fn any_label_and_value_are_read_back_exactly(
        label in generate_text(EXPOSITION, 8),
        value in -1e30..1e30f64,
        splits in vec(any::<Index>(), 0..5),
    ) {
        let escaped = label.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let other_line = format!("q{{a=\"{escaped}.\"}} 0");
        let body = format!("{other_line}\nq{{b=\"{escaped}\",a=\"{escaped}\"}} {value:e}\n");
        let selector: Selector = format!("q{{a=\"{escaped}\"}}").parse().unwrap();
        let candidates = [create_metric(vec![Matcher::from_value("a", &label)])];
        let response = parse_body(Format::Prometheus, &candidates, body.as_bytes(), &splits).unwrap();
        let series = response.select_series(&selector.query).unwrap();
        let values: Vec<_> = series.iter().map(|it| it.value).collect();
        prop_assert_eq!(values, [value]);
    }

    #[test]
    fn any_json_gives_a_known_depth_or_none(
        value in generate_text(&["1", "-", "e9", ".5", "\"", "null", "[", "]", "{}", ",\"backlog\":"], 4),
        splits in vec(any::<Index>(), 0..5),
    ) {
        let body = format!("{{\"backlog\":{value}}}");
        let selectors = MetricSelectors::new(&create_settings("http://localhost", &[])).unwrap();
        let read_depth = |splits| {
            let response = parse_body(Format::Json, &[], body.as_bytes(), splits).ok()?;
            let plan = Plan::new(&selectors, &response).ok()?;
            plan.read_sample(&response, &mut Totals::default()).ok()?.0.depth
        };
        prop_assert!(read_depth(&splits).is_none_or(|depth| depth >= 0.0 && depth.is_finite()));
        prop_assert_eq!(read_depth(&splits), read_depth(&[]));
    }

}
