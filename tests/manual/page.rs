//! The examples and the links of a Markdown page.

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

/// A fenced block.
#[derive(Default)]
pub struct Block {
    pub line: usize,
    pub language: String,
    pub text: String,
    /// The HTML comment just before the block.
    comment: String,
}

impl Block {
    /// The text after `key:` in the block's comment.
    pub fn mark(&self, key: &str) -> Option<&str> {
        let inside = self
            .comment
            .trim()
            .strip_prefix("<!--")?
            .strip_suffix("-->")?;
        Some(inside.trim().strip_prefix(key)?.strip_prefix(':')?.trim())
    }

    /// The file name in the block's first line, as in `# train.py`.
    pub fn file_name(&self) -> Option<&str> {
        let name = self.text.lines().next()?.strip_prefix("# ")?;
        (name.contains('.') && !name.contains(' ')).then_some(name)
    }
}

#[derive(Default)]
pub struct Page {
    pub blocks: Vec<Block>,
    pub links: Vec<String>,
    /// The anchors that GitHub gives the page's headings.
    pub anchors: Vec<String>,
}

impl Page {
    pub fn parse(markdown: &str) -> Self {
        let mut page = Self::default();
        let mut comment = String::new();
        let mut text = String::new();
        for (event, span) in Parser::new_ext(markdown, Options::ENABLE_TABLES).into_offset_iter() {
            match event {
                Event::Html(html) => comment = html.to_string(),
                Event::Text(more) | Event::Code(more) => text += &more,
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.to_string());
                }
                Event::Start(Tag::CodeBlock(kind)) => {
                    text.clear();
                    page.blocks.push(Block {
                        line: markdown[..span.start].lines().count() + 1,
                        language: match kind {
                            CodeBlockKind::Fenced(language) => language.to_string(),
                            CodeBlockKind::Indented => String::new(),
                        },
                        comment: std::mem::take(&mut comment),
                        ..Block::default()
                    });
                }
                Event::End(TagEnd::CodeBlock) => {
                    page.blocks.last_mut().unwrap().text = text.clone()
                }
                Event::Start(Tag::Heading { .. } | Tag::Paragraph) => {
                    comment.clear();
                    text.clear();
                }
                Event::End(TagEnd::Heading(_)) => {
                    text.retain(|c| c.is_alphanumeric() || " -_".contains(c));
                    page.anchors.push(text.to_lowercase().replace(' ', "-"));
                }
                _ => {}
            }
        }
        page
    }
}
