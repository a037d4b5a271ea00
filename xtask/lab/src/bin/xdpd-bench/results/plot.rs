//! Draws cost against size as SVG. The colours are legible on a light page and on a dark one.

use super::figure::{Figure, grouped};

const INK: &str = "#7d8590";
/// Dashes tell the lines apart where colour does not.
const STYLES: [(&str, &str); 4] =
    [("#2f81f7", "none"), ("#d9622b", "8 4"), ("#2a9d68", "2 4"), ("#a866d9", "10 3 2 3")];
const LEFT: f64 = 64.0;
const RIGHT: f64 = 700.0;
const TOP: f64 = 78.0;
const BOTTOM: f64 = 360.0;

pub struct Plot {
    pub name: &'static str,
    pub title: &'static str,
    pub x_label: &'static str,
    pub series: Vec<&'static str>,
    /// A size, and the nanoseconds of each series at that size.
    pub points: Vec<(usize, Vec<Figure>)>,
}

fn text(x: f64, y: f64, attributes: &str, words: &str) -> String {
    format!("<text x='{x:.1}' y='{y:.1}' {attributes}>{words}</text>\n")
}

/// Maps `low..high` to `from..to` logarithmically. Values outside the range go to its edges.
fn scale((low, high): (f64, f64), (from, to): (f64, f64)) -> impl Fn(f64) -> f64 {
    move |value| from + (to - from) * (value.clamp(low, high) / low).ln() / (high / low).ln()
}

impl Plot {
    /// Returns ticks for the y axis, from 1, 2, 5, 10, 20 and so on, that span every figure.
    fn ticks(&self) -> Vec<usize> {
        let all = self.points.iter().flat_map(|(_, figures)| figures);
        let (low, high) = all.fold((f64::MAX, 2.0f64), |(low, high), figure| {
            (low.min(figure.quantile(0.25)), high.max(figure.quantile(0.75)))
        });
        let steps: Vec<_> = (0..7).flat_map(|n| [1, 2, 5].map(|m| m * 10usize.pow(n))).collect();
        let first = steps.iter().rposition(|&step| (step as f64) < low).unwrap_or(0);
        let last = steps.iter().position(|&step| step as f64 >= high).unwrap_or(steps.len() - 1);
        steps[first..=last].to_vec()
    }

    pub fn svg(&self) -> String {
        let (ticks, sizes) = (self.ticks(), self.points.iter().map(|point| point.0).collect());
        let ends = |values: &Vec<usize>| (values[0] as f64, values[values.len() - 1] as f64);
        let (x, y) = (scale(ends(&sizes), (LEFT, RIGHT)), scale(ends(&ticks), (BOTTOM, TOP)));
        let mut svg = format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='760' height='412' \
             viewBox='0 0 760 412' font-family='sans-serif' font-size='14' fill='{INK}'>\n\
             <title>{}</title>\n",
            self.title
        );
        let heading = format!("{}, in nanoseconds (lower is better)", self.title);
        svg += &text(LEFT, 24.0, "font-size='16' font-weight='bold'", &heading);
        for tick in ticks {
            let y = y(tick as f64);
            svg += &format!("<path d='M{LEFT} {y:.1}H{RIGHT}' stroke='{INK}' opacity='.3'/>\n");
            svg += &text(LEFT - 10.0, y + 5.0, "text-anchor='end'", &grouped(tick));
        }
        for size in sizes {
            svg += &text(x(size as f64), BOTTOM + 22.0, "text-anchor='middle'", &grouped(size));
        }
        let caption = format!("{} (both axes are logarithmic)", self.x_label);
        svg += &text((LEFT + RIGHT) / 2.0, BOTTOM + 44.0, "text-anchor='middle'", &caption);

        let mut legend = LEFT;
        for (index, (name, (colour, dashes))) in self.series.iter().zip(STYLES).enumerate() {
            let mut line = format!("M{legend} 50h28");
            svg += &text(legend + 34.0, 55.0, &format!("fill='{colour}'"), name);
            legend += 60.0 + 7.5 * name.len() as f64;
            for (position, (size, figures)) in self.points.iter().enumerate() {
                let x = x(*size as f64);
                let [low, middle, high] = [0.25, 0.5, 0.75].map(|q| y(figures[index].quantile(q)));
                line += &format!("{}{x:.1} {middle:.1}", if position == 0 { 'M' } else { 'L' });
                svg += &format!(
                    "<path d='M{x:.1} {low:.1}V{high:.1}' stroke='{colour}'/>\
                     <circle cx='{x:.1}' cy='{middle:.1}' r='3.5' fill='{colour}'/>\n"
                );
            }
            svg += &format!(
                "<path d='{line}' fill='none' stroke='{colour}' stroke-width='2.5' \
                 stroke-dasharray='{dashes}'/>\n"
            );
        }
        svg + "</svg>\n"
    }
}
