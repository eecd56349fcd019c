fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // The client keeps the names of its calls, so it must never be unloaded.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libgpupool-math.so,-Bsymbolic,-z,nodelete");
}
