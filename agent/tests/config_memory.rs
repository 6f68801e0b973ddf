//! Checks the peak heap size of reading a config file. This is its own test binary with one test,
//! because the allocator counts the whole process.

use std::fs;

use connshed::config::{Config, Entries};
use peak_alloc::PeakAlloc;

#[global_allocator]
static ALLOCATOR: PeakAlloc = PeakAlloc;

const FILE_BYTES: usize = 4 << 20;
/// Leaves 6 MB of the documented 32 MB for the rest of the process.
const MAX_HEAP_BYTES: usize = 26_000_000;

/// Repeats `pattern` between `prefix` and `suffix`, up to the file size limit.
fn fill_file(prefix: &str, pattern: &str, suffix: &str) -> String {
    let count = (FILE_BYTES - prefix.len() - suffix.len()) / pattern.len();
    [prefix, &pattern.repeat(count), suffix].concat()
}

fn build_services(lines: &str) -> String {
    (1..=512).map(|port| format!("[[service]]\nport={port}\n{lines}\n")).collect()
}

/// `expected` is the number of services, or `None` if the file is invalid.
#[track_caller]
fn assert_bounded(text: &str, expected: Option<usize>) {
    assert!(text.len() <= FILE_BYTES, "{} bytes", text.len());
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    ALLOCATOR.reset_peak_usage();
    let initial_bytes = ALLOCATOR.current_usage();
    let result = Config::from_file(file.path(), &Entries::default());
    let peak_bytes = ALLOCATOR.peak_usage() - initial_bytes;
    println!("{peak_bytes:>9} bytes for {:?}", &text[..40]);
    assert_eq!(result.as_ref().ok().map(|it| it.services.len()), expected, "{:?}", result.err());
    assert!(peak_bytes < MAX_HEAP_BYTES, "{peak_bytes} bytes");
}

#[test]
fn any_file_within_the_size_limit_is_read_in_bounded_memory() {
    let service = "[[service]]\nport=1\n";
    for pattern in ["=", "[", "{", "a.", "a\n", "\"", "\0", "a=1\n", "[[service]]\n", service] {
        assert_bounded(&fill_file("", pattern, ""), None);
    }
    for (prefix, pattern, suffix) in [
        ("exempt=[", "1,", "]"),
        ("exempt=[", "[", ""),
        ("exempt='", "::,", "::'"),
        ("name=\"", "\\t", "\""),
        ("name=", "1.", ""),
        ("class=[", &format!("'a=1%:{}::',", "::,".repeat(1360)), "]"),
    ] {
        assert_bounded(&fill_file(&format!("{service}{prefix}"), pattern, suffix), None);
    }
    let distinct_keys: String = (0..400_000).map(|index| format!("k{index}=1\n")).collect();
    assert_bounded(&distinct_keys, None);

    assert_bounded(&fill_file(service, "\n", ""), Some(1));
    assert_bounded(&fill_file(&format!("{service}exempt=["), "#\n", "]"), Some(1));
    let padded_network = format!("'{:4090}',", "::");
    assert_bounded(&fill_file(&format!("{service}exempt=["), &padded_network, "]"), Some(1));

    let networks = format!("exempt=[{}]", "'::',".repeat(1024));
    let selector = format!("a{{{}}}", "b=``,".repeat(810));
    let classes = [257, 257, 257, 253].into_iter().enumerate();
    let classes = classes.map(|(index, count)| {
        format!("'c{index}=1%:{}',", vec![format!("::{index}"); count].join(","))
    });
    for lines in [
        format!("{networks}\ninterface=[{}]", format!("'{:40}',", "eth0").repeat(64)),
        format!("class=[{}]", classes.collect::<String>()),
        format!("scrape='http://a'\ndepth-metric='{selector}'\nwait-metric='{selector}'"),
    ] {
        assert_bounded(&fill_file(&build_services(&lines), "\n", ""), Some(512));
    }
    let inline: String = (1..=512).map(|port| format!("{{port={port},{networks}}},")).collect();
    assert_bounded(&format!("service=[{inline}]"), Some(512));
    let large_pattern = "scrape='http://a'\ndepth-metric='a{b=~`(c{1000}){300}`}'\nport=999";
    assert_bounded(
        &fill_file(&build_services(&networks).replace("port=512", large_pattern), "\n", ""),
        Some(512),
    );
}
