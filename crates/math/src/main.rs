//! Prints the coverage page.

const PAGE: &str = include_str!(concat!(env!("OUT_DIR"), "/coverage.md"));

fn main() {
    print!("{PAGE}");
}

#[test]
fn the_committed_page_is_current() {
    assert!(
        PAGE == include_str!("../../../docs/library-coverage.md"),
        "run `cargo run -p gpupool-math > docs/library-coverage.md`"
    );
}
