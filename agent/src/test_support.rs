//! Shared by the parsers' property tests.

use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

pub fn create_proptest_config() -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(1);
    ProptestConfig { cases: 1000, rng_seed, failure_persistence: None, ..Default::default() }
}

/// Concatenates a grammar's own tokens, which reach deeper into a parser than random bytes do.
pub fn generate_text(
    tokens: &'static [&'static str],
    max_tokens: usize,
) -> impl Strategy<Value = String> {
    let token = prop_oneof![9 => select(tokens).prop_map(str::to_owned), 1 => "(?s)."];
    vec(token, 0..max_tokens).prop_map(|tokens| tokens.concat())
}
