//! Fused attention and convolutions through cuDNN's graph API, for the GPUs whose best instructions our kernels do not use.
//!
//! Each is a graph of one operation, and needs a plan. Plans are kept for the graphs most recently used.

mod attention;
mod descriptor;
mod graphs;

use std::cell::RefCell;
use std::num::NonZero;
use std::rc::Rc;

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::*;
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::*;
use cudarc::cudnn::sys::{self, cudnnBackendHeurMode_t};
use cudarc::driver::sys::CUstream;
use lru::LruCache;
use omni_backend::{Error, Result};

use crate::status::Status;
pub(crate) use attention::attend;
use descriptor::{Descriptor, Value};
pub(crate) use graphs::Graph;

/// An image size takes about a dozen plans.
const PLANS: NonZero<usize> = NonZero::new(256).unwrap();
/// The engines to try, in the order of cuDNN's preference.
const CANDIDATES: usize = 16;
/// An engine that wants more scratch memory than this is passed over.
const MOST_WORKSPACE: usize = 256 << 20;

pub(crate) struct Cudnn {
    handle: sys::cudnnHandle_t,
    plans: RefCell<LruCache<Graph, Rc<ExecutionPlan>>>,
}

// SAFETY: the handle belongs to no thread, and it is moved only while new, when no plan is shared.
unsafe impl Send for Cudnn {}

pub(crate) struct ExecutionPlan {
    plan: Descriptor,
    pub workspace_bytes: usize,
    /// What the plan was made from, and may still refer to.
    _parts: Vec<Descriptor>,
}

impl Cudnn {
    /// Makes a plan of each kind, since cuDNN takes a second or more to load its engines for the first.
    pub fn start() -> Result<Self> {
        let cudnn = Self::new()?;
        cudnn.plan(Graph::Convolution { height: 128, width: 128, inputs: 128, outputs: 128, side: 3 })?;
        cudnn.plan(Graph::Attention {
            capacity: attention::LEAST_CAPACITY,
            heads: 1,
            head_size: 128,
            strides: [128; 4],
            log_sum_exp: false,
        })?;
        Ok(cudnn)
    }

    pub fn new() -> Result<Self> {
        let mut handle = std::ptr::null_mut();
        // SAFETY: the pointer is to a live handle.
        unsafe { sys::cudnnCreate(&mut handle) }.or_fail("starting")?;
        Ok(Self { handle, plans: RefCell::new(LruCache::new(PLANS)) })
    }

    pub fn plan(&self, graph: Graph) -> Result<Rc<ExecutionPlan>> {
        self.plans.borrow_mut().try_get_or_insert(graph, || self.make_plan(graph).map(Rc::new)).cloned()
    }

    fn make_plan(&self, graph: Graph) -> Result<ExecutionPlan> {
        let mut parts = graph.describe()?;
        let operations = Descriptor::build(
            CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
            &[
                (CUDNN_ATTR_OPERATIONGRAPH_HANDLE, Value::Handle(self.handle)),
                (CUDNN_ATTR_OPERATIONGRAPH_OPS, Value::Descriptor(&parts[0])),
            ],
        )?;
        let mut refusal = String::from("it offers no engine");
        for mode in [cudnnBackendHeurMode_t::CUDNN_HEUR_MODE_A, cudnnBackendHeurMode_t::CUDNN_HEUR_MODE_FALLBACK] {
            let heuristic = Descriptor::build(
                CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR,
                &[
                    (CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, Value::Descriptor(&operations)),
                    (CUDNN_ATTR_ENGINEHEUR_MODE, Value::Heuristic(mode)),
                ],
            )?;
            for engine in
                heuristic.list(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, CANDIDATES)?
            {
                match self.plan_with(&engine) {
                    Ok((plan, workspace_bytes)) if workspace_bytes <= MOST_WORKSPACE => {
                        parts.extend([operations, heuristic, engine]);
                        return Ok(ExecutionPlan { plan, workspace_bytes, _parts: parts });
                    }
                    Ok(_) => refusal = "it needs too much memory".into(),
                    Err(error) => refusal = error.to_string(),
                }
            }
        }
        Err(Error::Unsupported(format!("cuDNN cannot run {graph:?} ({refusal}): ask for a smaller image")))
    }

    fn plan_with(&self, engine: &Descriptor) -> Result<(Descriptor, usize)> {
        let plan = Descriptor::build(
            CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR,
            &[
                (CUDNN_ATTR_EXECUTION_PLAN_HANDLE, Value::Handle(self.handle)),
                (CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, Value::Descriptor(engine)),
            ],
        )?;
        let workspace_bytes = plan.integer(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)? as usize;
        Ok((plan, workspace_bytes))
    }

    /// # Safety
    /// `addresses` must be the operands that the plan's [`Graph`] lists, in its order and with its shapes, and
    /// `workspace` must have the plan's `workspace_bytes`.
    pub unsafe fn run(&self, stream: CUstream, plan: &ExecutionPlan, addresses: &[u64], workspace: u64) -> Result<()> {
        let ids: Vec<i64> = (1..=addresses.len() as i64).collect();
        let operands = Descriptor::build(
            CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
            &[
                (CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, Value::Integers(&ids)),
                (CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, Value::Addresses(addresses)),
                (CUDNN_ATTR_VARIANT_PACK_WORKSPACE, Value::Addresses(&[workspace])),
            ],
        )?;
        // SAFETY: the stream lives as long as the backend that owns both.
        unsafe { sys::cudnnSetStream(self.handle, stream.cast()) }.or_fail("running a plan")?;
        // SAFETY: the caller vouches for the addresses.
        unsafe { sys::cudnnBackendExecute(self.handle, plan.plan.raw(), operands.raw()) }.or_fail("running a plan")
    }
}

impl Drop for Cudnn {
    fn drop(&mut self) {
        self.plans.get_mut().clear();
        // SAFETY: the handle is destroyed once, after its plans.
        unsafe { sys::cudnnDestroy(self.handle) };
    }
}
