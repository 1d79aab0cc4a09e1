//! A report as a picture: a bar for each pool, and a timeline for each sort of step.

use raddle_sched::Size;
use svg::Document;
use svg::node::element::{Rectangle, Text, Title};

use super::{PoolUse, Prediction, Report};

const WIDTH: f64 = 900.0;
const MARGIN: f64 = 16.0;
const ROW: f64 = 26.0;

/// Where the bars begin and how long they may be.
const LEFT: f64 = 170.0;
const LENGTH: f64 = 540.0;

/// From Okabe and Ito's colours, which most eyes tell apart.
const SORTS: [(&str, &str); 5] = [
    ("weights", "#0072b2"),
    ("mapped", "#56b4e9"),
    ("KV cache", "#e69f00"),
    ("activations", "#009e73"),
    ("overhead", "#999999"),
];
const BUSY: &str = "#0072b2";
const IDLE: &str = "#e8e8e8";

/// A document that grows downward, row by row.
struct Sheet {
    document: Document,
    top: f64,
}

impl Sheet {
    fn add(&mut self, node: impl Into<Box<dyn svg::Node>>) {
        svg::Node::append(&mut self.document, node);
    }

    fn text(&self, x: f64, text: &str) -> Text {
        Text::new(text).set("x", x).set("y", self.top + 14.0)
    }

    fn block(&self, x: f64, width: f64, colour: &str) -> Rectangle {
        let round = |value: f64| (value * 100.0).round() / 100.0;
        Rectangle::new()
            .set("x", round(x))
            .set("y", self.top)
            .set("width", round(width))
            .set("height", 18)
            .set("fill", colour)
    }

    fn heading(&mut self, text: &str) {
        self.top += ROW / 2.0;
        self.add(self.text(MARGIN, text).set("font-weight", "bold"));
        self.top += ROW;
    }

    /// Begins a row with its name, the room that it has, and a note after it.
    fn row(&mut self, name: &str, share: f64, note: &str) {
        self.add(self.text(MARGIN, name));
        self.add(self.block(LEFT, share * LENGTH, IDLE));
        self.add(self.text(LEFT + LENGTH + MARGIN / 2.0, note));
    }

    fn memory(&mut self, pools: &[PoolUse]) {
        // A budget far beyond the need would leave nothing to see of the others.
        let most = pools.iter().map(|pool| pool.total).fold(1, u64::max);
        let scale = pools.iter().filter_map(|pool| pool.budget).fold(most, u64::max).min(3 * most) as f64;
        for PoolUse { name, budget, weights, mapped, cache, activations, overhead, total } in pools {
            let note =
                budget.map_or(Size(*total).to_string(), |budget| format!("{} of {}", Size(*total), Size(budget)));
            self.row(name, budget.map_or(1.0, |budget| (budget as f64 / scale).min(1.0)), &note);
            let mut x = LEFT;
            for (&bytes, (sort, colour)) in [weights, mapped, cache, activations, overhead].into_iter().zip(SORTS) {
                let width = bytes as f64 / scale * LENGTH;
                self.add(self.block(x, width, colour).add(Title::new(format!("{sort}: {}", Size(bytes)))));
                x += width;
            }
            self.top += ROW;
        }
        for (x, (sort, colour)) in (0..).map(|index| LEFT + f64::from(index) * LENGTH / 4.5).zip(SORTS) {
            self.add(self.block(x, 10.0, colour));
            self.add(self.text(x + MARGIN, sort));
        }
        self.top += ROW;
    }

    fn timeline(&mut self, name: &str, Prediction { tokens, seconds, tokens_per_second, queues, .. }: &Prediction) {
        let (plural, milliseconds) = (if *tokens == 1 { "" } else { "s" }, 1e3 * seconds);
        self.heading(&format!(
            "{name}, predicted: {tokens} token{plural} in {milliseconds:.1} ms, {tokens_per_second:.1} a second"
        ));
        for queue in queues {
            let busy: f64 = queue.busy.iter().map(|(start, end)| end - start).sum();
            self.row(&queue.name, 1.0, &format!("{:.0}% busy", 100.0 * busy / seconds));
            for (start, end) in &queue.busy {
                self.add(self.block(LEFT + start / seconds * LENGTH, (end - start) / seconds * LENGTH, BUSY));
            }
            self.top += ROW;
        }
    }
}

impl Report {
    /// The memory and the predicted timelines as an SVG picture.
    pub fn to_svg(&self) -> String {
        let background = Rectangle::new().set("width", "100%").set("height", "100%").set("fill", "white");
        let document = Document::new().set("font-family", "sans-serif").set("font-size", 13).add(background);
        let mut sheet = Sheet { document, top: 0.0 };
        sheet.heading(&format!("Memory, with a context of {} tokens", self.context));
        sheet.memory(&self.pools);
        sheet.timeline("Prompt", &self.prompt);
        sheet.timeline("Generation", &self.generation);
        sheet.heading("Placement");
        for choice in &self.choices {
            let line = format!("{}, {}: {}", choice.parts, Size(choice.bytes), choice.seat);
            sheet.add(sheet.text(MARGIN, &line).add(Title::new(choice.reason.as_str())));
            sheet.top += 0.75 * ROW;
        }
        let height = (sheet.top + MARGIN).ceil();
        format!("{}\n", sheet.document.set("viewBox", (0, 0, WIDTH, height)).set("width", WIDTH).set("height", height))
    }
}
