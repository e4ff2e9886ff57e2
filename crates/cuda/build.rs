//! Rebuilds the crate when a kernel that it embeds changes.

fn main() {
    println!("cargo::rerun-if-changed=../../kernels");
}
