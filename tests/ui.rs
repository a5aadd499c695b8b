//! The attribute's compile errors. `TRYBUILD=overwrite` rewrites the expected ones.

#[test]
fn errors() {
    let cases = trybuild::TestCases::new();
    cases.compile_fail("tests/ui/*.rs");
    #[cfg(feature = "time-zones")]
    cases.compile_fail("tests/ui/zones/*.rs");
}
