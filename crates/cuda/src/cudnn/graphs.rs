//! The operations that we ask of cuDNN, in its terms.

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::*;
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::*;
use cudarc::cudnn::sys::cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION;
use cudarc::cudnn::sys::cudnnDataType_t::{CUDNN_DATA_BFLOAT16, CUDNN_DATA_FLOAT};
use omni_backend::Result;

use super::descriptor::{Descriptor, Value};

/// An operation and the shapes that a plan for it is tied to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Graph {
    /// Attention within one sequence. The operands are the queries, keys, values and output, whose rows are `strides`
    /// apart, and then the scale: an f32 in host memory.
    Attention { length: usize, heads: usize, head_size: usize, strides: [usize; 4] },
    /// A convolution that keeps the size. The operands are the input, weight and output, all dense with channels last.
    Convolution { height: usize, width: usize, inputs: usize, outputs: usize, side: usize },
}

impl Graph {
    /// The operation's descriptor, and then those that it refers to.
    pub(super) fn describe(self) -> Result<Vec<Descriptor>> {
        match self {
            Self::Attention { length, heads, head_size, strides } => {
                let [q, k, v, out] = std::array::from_fn(|i| {
                    tensor(i, [1, heads, length, head_size], [length * strides[i], head_size, strides[i], 1], false)
                });
                let (q, k, v, out, scale) = (q?, k?, v?, out?, tensor(4, [1; 4], [1; 4], true)?);
                let operation = Descriptor::build(
                    CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR,
                    &[
                        (CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC, Value::Descriptor(&q)),
                        (CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC, Value::Descriptor(&k)),
                        (CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC, Value::Descriptor(&v)),
                        (CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC, Value::Descriptor(&out)),
                        (CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC, Value::Descriptor(&scale)),
                    ],
                )?;
                Ok(vec![operation, q, k, v, out, scale])
            }
            Self::Convolution { height, width, inputs, outputs, side } => {
                let channels_last =
                    |index, [n, c, h, w]: [usize; 4]| tensor(index, [n, c, h, w], [h * w * c, 1, w * c, c], false);
                let x = channels_last(0, [1, inputs, height, width])?;
                let weight = channels_last(1, [outputs, inputs, side, side])?;
                let out = channels_last(2, [1, outputs, height, width])?;
                let padding = [side as i64 / 2; 2];
                let convolution = Descriptor::build(
                    CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR,
                    &[
                        (CUDNN_ATTR_CONVOLUTION_COMP_TYPE, Value::DataType(CUDNN_DATA_FLOAT)),
                        (CUDNN_ATTR_CONVOLUTION_CONV_MODE, Value::ConvolutionMode(CUDNN_CROSS_CORRELATION)),
                        (CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, Value::Integers(&[2])),
                        (CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, Value::Integers(&padding)),
                        (CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, Value::Integers(&padding)),
                        (CUDNN_ATTR_CONVOLUTION_DILATIONS, Value::Integers(&[1, 1])),
                        (CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, Value::Integers(&[1, 1])),
                    ],
                )?;
                let operation = Descriptor::build(
                    CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
                    &[
                        (CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, Value::Descriptor(&x)),
                        (CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, Value::Descriptor(&weight)),
                        (CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, Value::Descriptor(&out)),
                        (CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, Value::Descriptor(&convolution)),
                        (CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, Value::Float(1.0)),
                        (CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, Value::Float(0.0)),
                    ],
                )?;
                Ok(vec![operation, convolution, x, weight, out])
            }
        }
    }
}

/// Operand `index`: bf16 on the GPU, or f32 on the host.
fn tensor(index: usize, shape: [usize; 4], strides: [usize; 4], on_host: bool) -> Result<Descriptor> {
    let (data_type, alignment) = if on_host { (CUDNN_DATA_FLOAT, 4) } else { (CUDNN_DATA_BFLOAT16, 16) };
    Descriptor::build(
        CUDNN_BACKEND_TENSOR_DESCRIPTOR,
        &[
            (CUDNN_ATTR_TENSOR_UNIQUE_ID, Value::Integers(&[index as i64 + 1])),
            (CUDNN_ATTR_TENSOR_DATA_TYPE, Value::DataType(data_type)),
            (CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, Value::Integers(&[alignment])),
            (CUDNN_ATTR_TENSOR_DIMENSIONS, Value::Integers(&shape.map(|n| n as i64))),
            (CUDNN_ATTR_TENSOR_STRIDES, Value::Integers(&strides.map(|n| n as i64))),
            (CUDNN_ATTR_TENSOR_IS_BY_VALUE, Value::Flag(on_host)),
        ],
    )
}
