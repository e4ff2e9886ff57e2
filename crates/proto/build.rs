//! Generates the gRPC code with a Rust protobuf compiler, so that building needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../proto");
    let descriptors = protox::compile(["omni/worker/v1/worker.proto"], ["../../proto"])?;
    tonic_prost_build::configure().bytes(".omni.worker.v1.Decoded.rgb").compile_fds(descriptors)?;
    Ok(())
}
