//! Edge cases of Prometheus text and OpenMetrics.

use super::*;

const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0";

#[tokio::test]
async fn every_form_of_line_gives_its_value() {
    for (selector, line) in [
        ("a:b", "a:b 7"),
        ("q", "q{} 7"),
        ("q", "q 007.0e0 1700000000000"),
        ("q", "  q\t{ a = \"1\" , }\t+7 \r"),
        ("q", "q 7 1.5 # {trace=\"} 9\"} 8"),
        ("q", "q 1 100\nq 7 200"),
        ("q", "qq 1\nq.x 1\n# q 1\n# HELP q q 1\nq 7"),
        (r#"q{a="} 1 # {"}"#, r#"q{a="} 1 # {"} 7"#),
        (r#"q{a="\"\n\\",b="é"}"#, r#"q{a="\"\n\\",b="é"} 7"#),
        (r"q{a=`\z`}", r#"q{a="\z"} 7"#),
        (r#"{"db.wait","a.b"="c"}"#, r#"{"db.wait","a.b"="c"} 7"#),
    ] {
        let sample = fetch_once(&format!("up 1\n{line}\n"), &[("depth", selector)]).await;
        assert_eq!(sample.depth, Some(7.0), "{line}");
    }
}

#[tokio::test]
async fn a_malformed_line_matters_only_if_it_is_selected() {
    for line in ["q", "q seven", "q{a=1} 7", "q{a=\"1} 7", "q{a=\"1\"}"] {
        let body = format!("{line}\n{DEPTH_7}");
        let mut sampler = create_scraper(&[&body], &[("depth", "q")]);
        assert_error(sampler.fetch_sample().await, false, "a line of q is malformed");
        assert_eq!(fetch_once(&body, &[]).await.depth, Some(7.0));
    }
}

#[tokio::test]
async fn truncated_openmetrics_is_rejected() {
    let whole = build_ok_response(OPENMETRICS, format!("{DEPTH_7}# EOF"));
    let server = MockServer::with_responses(vec![whole, build_ok_response(OPENMETRICS, DEPTH_7)]);
    let mut sampler = create_sampler(create_settings(&server.get_url(), &[]));
    assert_eq!(sampler.fetch_sample().await.unwrap().depth, Some(7.0));
    assert_error(sampler.fetch_sample().await, false, "# EOF");
}
