//! Reads a model's tensors by name, checks their shapes and converts them to `f32`.

use safetensors::{Dtype, SafeTensors};

use crate::BoxError;

/// The tensors whose names start with one prefix.
pub(super) struct Weights<'a> {
    tensors: &'a SafeTensors<'a>,
    prefix: String,
}

impl<'a> Weights<'a> {
    /// Finds the encoder. A model that was saved with a task head nests it under the model's type.
    pub(super) fn of_encoder(tensors: &'a SafeTensors<'a>, model_type: Option<&str>) -> Self {
        let root = Self {
            tensors,
            prefix: String::new(),
        };
        match model_type {
            Some(name) if !root.has("embeddings.word_embeddings.weight") => root.within(name),
            _ => root,
        }
    }

    pub(super) fn within(&self, name: &str) -> Self {
        Self {
            tensors: self.tensors,
            prefix: format!("{}{name}.", self.prefix),
        }
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.tensors
            .tensor(&format!("{}{name}", self.prefix))
            .is_ok()
    }

    pub(super) fn read(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, BoxError> {
        let name = format!("{}{name}", self.prefix);
        let tensor = self
            .tensors
            .tensor(&name)
            .map_err(|_| format!("it has no tensor `{name}`"))?;
        let found = tensor.shape();
        if found != shape {
            return Err(
                format!("`{name}` has the shape {found:?}, and should have {shape:?}").into(),
            );
        }
        let bytes = tensor.data();
        match tensor.dtype() {
            Dtype::F32 => Ok(decode(bytes, f32::from_le_bytes)),
            Dtype::F64 => Ok(decode(bytes, |value| f64::from_le_bytes(value) as f32)),
            Dtype::F16 => Ok(decode(bytes, f16_to_f32)),
            // A bfloat16 is the upper half of an `f32`.
            Dtype::BF16 => Ok(decode(bytes, |[low, high]| {
                f32::from_le_bytes([0, 0, low, high])
            })),
            other => Err(format!("`{name}` has the unsupported type {other:?}").into()),
        }
    }
}

fn decode<const WIDTH: usize>(bytes: &[u8], convert: impl Fn([u8; WIDTH]) -> f32) -> Vec<f32> {
    bytes.as_chunks().0.iter().copied().map(convert).collect()
}

fn f16_to_f32(bytes: [u8; 2]) -> f32 {
    const INFINITY: u32 = 0x7C00;
    /// 2 to the power of 112, the difference between the two formats' exponent biases.
    const REBIAS: f32 = (1_u128 << 112) as f32;
    let bits = u32::from(u16::from_le_bytes(bytes));
    let magnitude = match bits & 0x7FFF {
        finite @ ..INFINITY => f32::from_bits(finite << 13) * REBIAS,
        INFINITY => f32::INFINITY,
        _ => f32::NAN,
    };
    if bits & 0x8000 == 0 {
        magnitude
    } else {
        -magnitude
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_precision_converts_exactly() {
        for (bits, expected) in [
            (0x0000, 0.0),
            (0x0001, 1.0 / 16_777_216.0),
            (0x3C00, 1.0),
            (0xC100, -2.5),
            (0x7BFF, 65_504.0),
            (0xFC00, f32::NEG_INFINITY),
        ] {
            assert_eq!(f16_to_f32(u16::to_le_bytes(bits)), expected);
        }
    }
}
