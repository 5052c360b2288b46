//! Latency against load, as a table and as docs/latency.svg.

use std::fmt::Write;
use std::path::Path;

use crate::calls::Calls;
use crate::rounds::{median, open};
use crate::servers::{Kind, Server};
use crate::work::Work;
use crate::{sized, table};

/// Checks a second, and then p50 and p99 in microseconds.
type Point = [f64; 3];

/// Each server is loaded at shares of what it can take. A point is the median of three short runs.
pub async fn draw() {
    table(1, "Server | Checks a second | p50 | p99");
    let (work, mut curves) = (Work::new(), Vec::new());
    for kind in [Kind::OpaWithTokenCache, Kind::Toolgate, Kind::Floor] {
        let server = Server::start(kind, &work, work.setup()).await;
        let most = server.capacity(Calls::TOKEN).await;
        let shares = [0.01, 0.03, 0.1, 0.25, 0.5, 0.7, 0.85, 0.95];
        let mut points = Vec::new();
        for rate in
            shares.map(|share| share * most).into_iter().filter(|&rate| rate > sized(200.0, 20.0))
        {
            let mut runs = Vec::new();
            for _ in 0..sized(3, 1) {
                let pace = open(rate, (400.0 / rate).max(0.4));
                let measured = server.run(Calls::TOKEN, pace).await.measured;
                runs.push([measured.per_second(), measured.micros(0.5), measured.micros(0.99)]);
            }
            let [rate, p50, p99] = [0, 1, 2].map(|at| median(runs.iter().map(|run| run[at])));
            println!("| {} | {rate:.0} | {p50:.0} µs | {p99:.0} µs |", kind.name());
            points.push([rate, p50, p99]);
        }
        curves.push((if kind.is_opa() { "OPA" } else { kind.name() }, points));
    }
    // A quick run must not replace the manual's plot.
    let folder = sized(concat!(env!("CARGO_MANIFEST_DIR"), "/docs"), env!("CARGO_TARGET_TMPDIR"));
    let file = Path::new(folder).join("latency.svg");
    std::fs::write(&file, plot(&curves)).unwrap();
    eprintln!("wrote {}", file.display());
}

/// A logarithmic axis over whole powers of ten.
struct Axis {
    powers: [i32; 2],
    pixels: [f64; 2],
}

impl Axis {
    fn around(values: impl Iterator<Item = f64> + Clone, pixels: [f64; 2]) -> Self {
        let least = values.clone().fold(f64::MAX, f64::min).log10().floor() as i32;
        let most = values.fold(1.0, f64::max).log10().ceil() as i32;
        Self { powers: [least, most.max(least + 1)], pixels }
    }

    fn at(&self, value: f64) -> f64 {
        let ([least, most], [from, to]) = (self.powers.map(f64::from), self.pixels);
        (from + (value.log10() - least) / (most - least) * (to - from)).round()
    }

    fn ticks(&self) -> impl Iterator<Item = (f64, f64)> {
        let values = (self.powers[0]..=self.powers[1]).map(|power| 10_f64.powi(power));
        values.map(|value| (value, self.at(value)))
    }
}

/// The colours are mid-tones on no background, which read on a light page and on a dark one.
fn plot(curves: &[(&str, Vec<Point>)]) -> String {
    let all = || curves.iter().flat_map(|(_, points)| points);
    let ([left, right], [bottom, top]) = ([64.0, 600.0], [312.0, 44.0]);
    let across = Axis::around(all().map(|point| point[0]), [left, right]);
    let up = Axis::around(all().flat_map(|point| [point[1], point[2]]), [bottom, top]);
    let mut svg = String::from(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 360" width="640" role="img" font-family="sans-serif" font-size="13" fill="#7a828c">
<title>Latency against load on one core, for OPA, toolgate and the floor</title>
<text x="332" y="352" text-anchor="middle">checks a second</text>
<path d="M440 16h24" stroke="#7a828c" stroke-width="2"/><text x="470" y="20">p50</text>
<path d="M520 16h24" stroke="#7a828c" stroke-width="2" stroke-dasharray="5 4"/><text x="550" y="20">p99</text>
"##,
    );
    let mut add = |element: String| writeln!(svg, "{element}").unwrap();
    let grid = r##"stroke="#7a828c" stroke-opacity=".3""##;
    for (rate, x) in across.ticks() {
        let label = if rate < 1e3 { rate.to_string() } else { format!("{}k", rate / 1e3) };
        add(format!(
            r#"<path d="M{x} {top}V{bottom}" {grid}/><text x="{x}" y="331" text-anchor="middle">{label}</text>"#
        ));
    }
    for (micros, y) in up.ticks() {
        let label =
            if micros < 1e3 { format!("{micros} µs") } else { format!("{} ms", micros / 1e3) };
        add(format!(
            r#"<path d="M{left} {y}H{right}" {grid}/><text x="58" y="{}" text-anchor="end">{label}</text>"#,
            y + 4.0
        ));
    }
    for (((name, points), colour), x) in
        curves.iter().zip(["#d9730d", "#2f81f7", "#7a828c"]).zip([64, 134, 234])
    {
        add(format!(r#"<text x="{x}" y="20" fill="{colour}" font-weight="bold">● {name}</text>"#));
        for (column, dashes) in [(1, "none"), (2, "5 4")] {
            let corner =
                |point: &Point| format!("{},{}", across.at(point[0]), up.at(point[column]));
            let corners = points.iter().map(corner).collect::<Vec<_>>().join(" ");
            add(format!(
                r#"<polyline points="{corners}" fill="none" stroke="{colour}" stroke-width="2" stroke-linejoin="round" stroke-dasharray="{dashes}"/>"#
            ));
        }
    }
    svg + "</svg>\n"
}
