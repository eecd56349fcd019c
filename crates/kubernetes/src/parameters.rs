//! The driver's opaque parameters in a claim or a class. A pure decision.

use gpupool_wire::quantity;
use serde_json::Value;

pub const API_VERSION: &str = "gpupool.internal/v1";
pub const KIND: &str = "Parameters";

#[derive(Debug, Default, PartialEq)]
pub struct Parameters {
    /// For each device.
    pub offload_bytes: Option<u64>,
}

impl Parameters {
    pub fn parse(given: &Value) -> Result<Self, String> {
        let fields = given.as_object().ok_or("parameters must be an object")?;
        let mut parameters = Self::default();
        for (name, expected) in [("apiVersion", API_VERSION), ("kind", KIND)] {
            if given[name] != expected {
                return Err(format!(
                    "parameters need {name}: {expected}, and have {}",
                    given[name]
                ));
            }
        }
        for (name, value) in fields {
            match name.as_str() {
                "apiVersion" | "kind" => {}
                "offload" => {
                    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
                    let bytes = quantity::offload(&text);
                    parameters.offload_bytes =
                        Some(bytes.map_err(|why| format!("offload is {value}: {why}"))?);
                }
                _ => {
                    return Err(format!("there is no parameter {name:?}; the only one is offload"));
                }
            }
        }
        Ok(parameters)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn with(name: &str, value: Value) -> Result<Option<u64>, String> {
        let mut given = json!({"apiVersion": API_VERSION, "kind": KIND});
        given[name] = value;
        Parameters::parse(&given).map(|parameters| parameters.offload_bytes)
    }

    #[test]
    fn a_size_is_text_or_a_number_of_bytes() {
        assert_eq!(with("offload", json!("8Gi")), Ok(Some(8 << 30)));
        assert_eq!(with("offload", json!(4 << 20)), Ok(Some(4 << 20)));
        assert_eq!(with("offload", json!(0)), Ok(Some(0)));
        assert_eq!(with("kind", json!(KIND)), Ok(None));
    }

    #[test]
    fn a_mistake_is_named() {
        for (name, value, words) in [
            ("offload", json!("plenty"), r#"offload is "plenty": expected a size"#),
            ("offload", json!(8), "a bare number is bytes"),
            ("offload", json!(-1), "offload is -1"),
            ("offload", json!(null), "offload is null"),
            ("ofload", json!("8Gi"), r#"no parameter "ofload""#),
            ("apiVersion", json!("gpupool.internal/v2"), "need apiVersion: gpupool.internal/v1"),
        ] {
            let why = with(name, value).unwrap_err();
            assert!(why.contains(words), "{why}");
        }
        assert!(Parameters::parse(&json!([])).is_err());
    }
}
