//! The backend for NVIDIA GPUs: bf16 and INT8 from Ampere on, and FP8 from Ada on.
//!
//! Nothing is linked at build time. The libraries of CUDA 12 or 13 are loaded when a [`Cuda`] is made, and the kernels
//! in `kernels/` are compiled by NVRTC for the GPU at hand. [`Routes`] says which kernel runs what. All work goes to one
//! stream, in order, which is what lets a tensor's memory be reused the moment the tensor is dropped.

#![allow(unsafe_code)]

mod backend;
mod blas;
mod cudnn;
mod diagnose;
mod gpu;
mod hopper;
mod inventory;
mod kernels;
mod libraries;
mod links;
mod memory;
mod ops;
mod portable;
mod profile;
mod rehearsal;
mod routes;
mod status;
mod streams;
mod tensor;

pub use backend::{Cuda, Options};
pub use diagnose::{Diagnosis, Finding, diagnose};
pub use gpu::gpu_present;
pub use inventory::{GpuInfo, inventory};
pub use libraries::Libraries;
pub use links::{EmulatedLinks, Nccl, nccl_settings};
pub use routes::{Generation, Routes};
pub use tensor::GpuTensor;
