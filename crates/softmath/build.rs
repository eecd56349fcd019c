fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // The driver calls back into it for queued work, so it must never be unloaded.
    println!(
        "cargo::rustc-cdylib-link-arg=-Wl,-soname,libgpupool-softmath.so,-Bsymbolic,-z,nodelete"
    );
}
