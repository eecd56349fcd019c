//! Sizes and times, as people type them.

use std::time::Duration;

use crate::accounts::PIECE_BYTES;

/// Bytes. `KB`, `MB`, `GB` and `TB` are powers of 1000; `KiB`, `Ki` and a bare `K` (and so on) are
/// powers of 1024. Case does not matter.
pub fn size(text: &str) -> Result<u64, String> {
    let scale = |unit: &str| {
        if matches!(unit, "" | "b") {
            return Some(1);
        }
        let (power, rest) = (1..)
            .zip("kmgt".chars())
            .find_map(|(power, prefix)| Some((power, unit.strip_prefix(prefix)?)))?;
        match rest {
            "" | "i" | "ib" => Some(1024_u64.pow(power)),
            "b" => Some(1000_u64.pow(power)),
            _ => None,
        }
    };
    scaled(text, scale, "a size such as 8GiB, 8 GB or 512m")
}

pub fn some_memory(text: &str) -> Result<u64, String> {
    let bytes = Some(size(text)?).filter(|bytes| *bytes >= PIECE_BYTES);
    bytes.ok_or_else(|| "it must be at least 2 MiB; a bare number is bytes".into())
}

/// 0 is for scripts that want none.
pub fn offload(text: &str) -> Result<u64, String> {
    if size(text)? == 0 { Ok(0) } else { some_memory(text) }
}

/// A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    const SECOND: u64 = 1_000_000_000;
    let scale = |unit: &str| match unit {
        "ns" => Some(1),
        // The micro sign and the Greek letter look alike, and keyboards make both.
        "us" | "\u{b5}s" | "\u{3bc}s" => Some(1_000),
        "ms" => Some(1_000_000),
        "" | "s" | "sec" => Some(SECOND),
        "m" | "min" => Some(60 * SECOND),
        "h" => Some(3600 * SECOND),
        "d" => Some(24 * 3600 * SECOND),
        _ => None,
    };
    scaled(text, scale, "a time such as 10s, 1.5ms or 2min").map(Duration::from_nanos)
}

pub fn show_size(bytes: u64) -> String {
    let (mut amount, mut unit) = (bytes as f64, "B");
    for larger in ["KiB", "MiB", "GiB", "TiB"] {
        if amount >= 1024.0 {
            (amount, unit) = (amount / 1024.0, larger);
        }
    }
    format!("{} {unit}", (amount * 10.0).round() / 10.0)
}

/// In its two largest units, such as `1h 5min`.
pub fn show_duration(time: Duration) -> String {
    let seconds = time.as_secs();
    if seconds < 60 {
        return format!("{}s", (time.as_secs_f64() * 10.0).round() / 10.0);
    }
    let amounts = [
        (seconds / 86_400, "d"),
        (seconds / 3600 % 24, "h"),
        (seconds / 60 % 60, "min"),
        (seconds % 60, "s"),
    ];
    let largest = amounts.into_iter().skip_while(|&(amount, _)| amount == 0).take(2);
    let shown =
        largest.filter(|&(amount, _)| amount > 0).map(|(amount, unit)| format!("{amount}{unit}"));
    Vec::from_iter(shown).join(" ")
}

/// Rounded up, so that only no time at all is 0.
pub fn whole_milliseconds(time: Duration) -> u64 {
    time.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX)
}

/// A decimal number times its unit's scale, in integers so that nothing is rounded but the result.
fn scaled(text: &str, scale: impl Fn(&str) -> Option<u64>, expected: &str) -> Result<u64, String> {
    let text = text.trim();
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let number = &text[..text.len() - unit.len()];
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = format!("{whole}{fraction}");
    let scale = scale(&unit.trim_start().to_lowercase())
        .filter(|_| !digits.is_empty() && !fraction.contains('.'))
        .ok_or_else(|| format!("expected {expected}"))?;
    let exact = || {
        let divisor = 10_u128.checked_pow(fraction.len().try_into().ok()?)?;
        let product = digits.parse::<u128>().ok()?.checked_mul(scale.into())?;
        u64::try_from(product / divisor).ok()
    };
    exact().ok_or_else(|| "the number is too large, or has too many digits".into())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn sizes() {
        let cases = [
            ("8GiB", 8 << 30),
            ("8 GB", 8_000_000_000),
            ("512m", 512 << 20),
            (" 1.5Gi ", 3 << 29),
            (".5k", 512),
            ("4096", 4096),
            ("2 tib", 2 << 40),
            ("7B", 7),
        ];
        for (text, bytes) in cases {
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
        for text in ["", "GiB", ".", "-1g", "1.2.3g", "8 gigs", "1e9", "1,5g", "99999999t"] {
            assert!(size(text).is_err(), "{text}");
        }
        assert_eq!([1, 3 << 29, 40 << 30].map(show_size), ["1 B", "1.5 GiB", "40 GiB"]);
    }

    #[test]
    fn times() {
        let cases = [
            ("100us", 100),
            ("100µs", 100),
            ("100 μs", 100),
            ("1.5ms", 1500),
            ("10", 10_000_000),
            ("0.25s", 250_000),
            ("2min", 120_000_000),
        ];
        for (text, micros) in cases {
            assert_eq!(duration(text), Ok(Duration::from_micros(micros)), "{text}");
        }
        for text in ["", "s", "-1s", "soon", "1 fortnight", "inf", "9999999999h"] {
            assert!(duration(text).is_err(), "{text}");
        }
        let shown =
            [1500, 60_000, 3_930_000, 86_460_000].map(Duration::from_millis).map(show_duration);
        assert_eq!(shown, ["1.5s", "1min", "1h 5min", "1d"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), ..ProptestConfig::default() })]

        #[test]
        fn only_text_with_a_number_is_accepted(text in "[0-9.]{0,50} ?[kmgsiµB]{0,3}|\\PC{0,12}") {
            let accepted = size(&text).is_ok() || duration(&text).is_ok();
            prop_assert!(!accepted || text.contains(|c: char| c.is_ascii_digit()));
        }

        #[test]
        fn fractions_are_exact(seconds in 0..1_000_000u64, millis in 0..1000u64) {
            let expected = Duration::from_millis(seconds * 1000 + millis);
            prop_assert_eq!(duration(&format!("{seconds}.{millis:03}s")), Ok(expected));
        }
    }
}
