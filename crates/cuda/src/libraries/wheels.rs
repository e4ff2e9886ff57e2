//! The libraries that the backend loads, and the wheels that hold them.

/// A major version of CUDA. A process takes all its libraries from one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Major {
    Twelve = 12,
    Thirteen = 13,
}

impl Major {
    pub const NEWEST_FIRST: [Self; 2] = [Self::Thirteen, Self::Twelve];
}

/// A library that the backend loads.
pub(crate) struct Library {
    pub name: &'static str,
    /// The file's name starts with `lib{stem}`, and so do those of its companions, which it loads by name.
    pub(super) stem: &'static str,
    /// The number at the end of the file's name, unless that is CUDA's major version.
    own_major: Option<u32>,
    /// What to give pip, for CUDA 12 and 13.
    requirements: [&'static str; 2],
}

pub(crate) const NVRTC: Library = Library {
    name: "NVRTC",
    stem: "nvrtc",
    own_major: None,
    requirements: ["nvidia-cuda-nvrtc-cu12==12.9.*", "nvidia-cuda-nvrtc==13.*"],
};
pub(crate) const CUBLAS_LT: Library = Library {
    name: "cuBLASLt",
    stem: "cublasLt",
    own_major: None,
    requirements: ["nvidia-cublas-cu12==12.9.*", "nvidia-cublas==13.*"],
};
pub(crate) const CUDNN: Library = Library {
    name: "cuDNN",
    stem: "cudnn",
    own_major: Some(9),
    requirements: ["nvidia-cudnn-cu12==9.19.*", "nvidia-cudnn-cu13==9.19.*"],
};
pub(crate) const NCCL: Library = Library {
    name: "NCCL",
    stem: "nccl",
    own_major: Some(2),
    requirements: ["nvidia-nccl-cu12==2.29.*", "nvidia-nccl-cu13==2.29.*"],
};

/// What every GPU needs.
pub(crate) const ESSENTIAL: [&Library; 2] = [&NVRTC, &CUBLAS_LT];

impl Library {
    pub(super) fn file(&self, major: Major) -> String {
        format!("lib{}.so.{}", self.stem, self.own_major.unwrap_or(major as u32))
    }

    pub fn requirement(&self, major: Major) -> &'static str {
        self.requirements[usize::from(major == Major::Thirteen)]
    }

    /// The wheel's name, as the folder of its metadata spells it.
    pub(super) fn wheel(&self, major: Major) -> String {
        self.requirement(major).split("==").next().unwrap_or_default().replace('-', "_")
    }
}

/// The shell command that installs `libraries`.
pub(crate) fn install_line(libraries: &[&Library], major: Major) -> String {
    libraries.iter().fold("pip install".into(), |line, library| format!("{line} '{}'", library.requirement(major)))
}
