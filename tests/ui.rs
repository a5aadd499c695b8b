//! The attribute's compile errors. `TRYBUILD=overwrite` rewrites the expected ones.

#[test]
fn errors() {
    trybuild::TestCases::new().compile_fail("tests/ui/*.rs");
}
