//! The results as a table, as JSON and as a chart.

use std::{fs, path::Path};

use anyhow::Result;
use plotters::prelude::*;
use serde::Serialize;

use super::{
    cases::{Case, Work},
    engines::Sample,
    median,
};

/// One engine's rate in each round.
#[derive(Serialize)]
pub struct Series {
    pub engine: String,
    /// Its fastest settings; absent if none worked.
    pub flags: Option<&'static str>,
    pub rates: Vec<f64>,
}

#[derive(Serialize)]
pub struct Row {
    work: String,
    model: String,
    file_bytes: u64,
    /// Hotset first.
    engines: Vec<Series>,
    /// In each round, hotset's rate over that of the peer with the best median.
    ratios: Vec<f64>,
    bytes_per_token: Option<f64>,
    /// The share of a plain read's bandwidth, at the same size and in the same run.
    bandwidth_share: Option<f64>,
}

impl Row {
    pub fn new(case: Case, file_bytes: u64, own: &[Sample], mut engines: Vec<Series>) -> Self {
        let working = engines.iter().filter(|peer| !peer.rates.is_empty());
        let fastest =
            working.max_by(|a, b| median(a.rates.clone()).total_cmp(&median(b.rates.clone())));
        let ratios = fastest
            .iter()
            .flat_map(|peer| own.iter().zip(&peer.rates))
            .map(|(own, peer)| own.rate / peer)
            .collect();
        engines.insert(
            0,
            Series {
                engine: "hotset".into(),
                flags: Some(""),
                rates: own.iter().map(|sample| sample.rate).collect(),
            },
        );
        let readings: Option<(Vec<_>, Vec<_>)> = own.iter().map(|sample| sample.reading).collect();
        let (bytes_per_token, bandwidth_share) =
            readings.map(|(bytes, shares)| (median(bytes), median(shares))).unzip();
        Self {
            work: case.work.name(),
            model: case.model_name(),
            file_bytes,
            engines,
            ratios,
            bytes_per_token,
            bandwidth_share,
        }
    }

    pub fn line(&self) -> String {
        let range = |values: &[f64]| {
            values.iter().fold((f64::MAX, f64::MIN), |(low, high), x| (x.min(low), x.max(high)))
        };
        let rate = |series: &Series| {
            let (middle, (low, high)) = (median(series.rates.clone()), range(&series.rates));
            let spread = 50.0 * (high - low) / middle;
            match series.rates.len() {
                0 => "failed".to_owned(),
                _ if self.work == Work::Start.name() => {
                    format!("{:.0} ms ±{spread:.0}%", 1e3 / middle)
                }
                _ => format!("{middle:.*} ±{spread:.0}%", usize::from(middle < 50.0)),
            }
        };
        let rates = self.engines.iter().map(rate).collect::<Vec<_>>().join(" | ");
        let (ratio, (low, high)) = (median(self.ratios.clone()), range(&self.ratios));
        let ratio = if self.ratios.is_empty() {
            String::new()
        } else {
            format!("**{ratio:.2}** ({low:.2}–{high:.2})")
        };
        let reading = self.bytes_per_token.zip(self.bandwidth_share);
        let reading = reading.map_or("|".into(), |(bytes, share)| {
            format!("{:.1} | {:.0}%", bytes / 1e6, 100.0 * share)
        });
        format!("| {} | {} | {rates} | {ratio} | {reading} |", self.work, self.model)
    }
}

pub fn write(setting: &str, rows: &[Row], folder: &Path) -> Result<()> {
    let names: Vec<&str> = rows
        .iter()
        .take(1)
        .flat_map(|row| &row.engines)
        .map(|series| series.engine.as_str())
        .collect();
    let header =
        format!("| work | model | {} | ratio | MB a token | of the limit |", names.join(" | "));
    let lines: Vec<String> = rows.iter().map(Row::line).collect();
    let table = format!(
        "{setting}\n\n{header}\n|---|---|{}\n{}\n",
        "--:|".repeat(names.len() + 3),
        lines.join("\n")
    );
    print!("\n{table}");

    fs::create_dir_all(folder)?;
    fs::write(folder.join("results.md"), table)?;
    fs::write(
        folder.join("results.json"),
        serde_json::json!({"setting": setting, "rows": rows}).to_string(),
    )?;
    let mut decoding: Vec<&Row> =
        rows.iter().filter(|row| row.work == Work::Decode.name()).collect();
    decoding.sort_by_key(|row| row.file_bytes);
    if !decoding.is_empty() {
        chart(setting, &names, &decoding, &folder.join("results.svg"))?;
    }
    eprintln!("\nwrote the results to {}", folder.display());
    Ok(())
}

/// Speed against size on log scales, where a constant bandwidth is a straight line.
fn chart(setting: &str, names: &[&str], rows: &[&Row], path: &Path) -> Result<()> {
    let points = |engine: usize| {
        let measured = rows.iter().filter(move |row| !row.engines[engine].rates.is_empty());
        measured.map(move |row| {
            (row.file_bytes as f64 / 1e6, median(row.engines[engine].rates.clone()))
        })
    };
    let span = |values: Vec<f64>| {
        values.iter().fold(f64::MAX, |a, b| a.min(*b)) / 1.4
            ..values.iter().fold(0.0, |a: f64, b| a.max(*b)) * 1.4
    };
    let (sizes, rates) = (0..names.len()).flat_map(points).unzip();

    let canvas = SVGBackend::new(path, (760, 440)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&canvas)
        .caption(format!("Decoding: {setting}"), ("sans-serif", 17))
        .margin(14)
        .x_label_area_size(40)
        .y_label_area_size(64)
        .build_cartesian_2d(span(sizes).log_scale(), span(rates).log_scale())?;
    let whole = |value: &f64| format!("{value:.0}");
    chart
        .configure_mesh()
        .x_desc("model file, MB")
        .y_desc("tokens a second")
        .x_label_formatter(&whole)
        .y_label_formatter(&whole)
        .label_style(("sans-serif", 14))
        .draw()?;
    let colours = [
        RGBColor(213, 94, 0),
        RGBColor(110, 110, 110),
        RGBColor(0, 114, 178),
        RGBColor(0, 158, 115),
    ];
    for ((engine, name), colour) in names.iter().enumerate().zip(colours.into_iter().cycle()) {
        let line = LineSeries::new(points(engine), colour.filled().stroke_width(2)).point_size(3);
        chart
            .draw_series(line)?
            .label(*name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(2)));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperRight)
        .label_font(("sans-serif", 15))
        .background_style(WHITE)
        .draw()?;
    Ok(canvas.present()?)
}
