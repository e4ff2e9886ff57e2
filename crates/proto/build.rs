//! Generates the gRPC code with a Rust protobuf compiler, so that building needs no `protoc`.

use std::path::Path;
use std::{env, fs};

const ROOT: &str = "../../proto";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={ROOT}");

    let mut public = protox::Compiler::new([ROOT])?;
    public.include_source_info(true).open_file("omni/v1/images.proto")?;
    fs::write(Path::new(&env::var("OUT_DIR")?).join("omni.v1.bin"), public.encode_file_descriptor_set())?;
    // The gateway reads a request as JSON fields, as it does over HTTP, so a new field needs no conversion.
    tonic_prost_build::configure()
        .build_client(false)
        .message_attribute(".omni.v1.GenerateRequest", "#[derive(serde::Serialize)]")
        .message_attribute(".omni.v1.Lora", "#[derive(serde::Serialize)]")
        .field_attribute(".omni.v1.GenerateRequest", r#"#[serde(skip_serializing_if = "is_absent")]"#)
        .compile_fds(public.file_descriptor_set())?;

    let descriptors =
        protox::compile(["worker", "peer", "node"].map(|file| format!("omni/worker/v1/{file}.proto")), [ROOT])?;
    // These fields hold pictures, and are not copied out of the message that they came in.
    tonic_prost_build::configure()
        .bytes(".omni.worker.v1.Decoded.rgb")
        .bytes(".omni.worker.v1.Previewed.rgb")
        .bytes(".omni.worker.v1.Job.cbor")
        .compile_fds(descriptors)?;
    Ok(())
}
