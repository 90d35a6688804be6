#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| verbring_fixture::adversary::commands(input));
