"""The tools of every scenario, over a world that keeps its books on disk for other processes."""

from support.world import World


class Travel:
    def __init__(self, folder, asynchronous):
        self.folder, self.ledger = folder, folder / "ledger.db"
        self.world = World(asynchronous=asynchronous)
        books = folder / "world.jsonl"
        kept = books.read_text() if books.exists() else ""
        self.world.keep_on_disk(books)
        books.write_text(kept)
        self.tools = [
            self.tool("flight"),
            self.tool("hotel"),
            self.tool("car"),
            self.tool("payment", approval=True),
            self.tool("mail", compensability="irreversible"),
        ]

    def tool(self, name, **options):
        tool = self.world.tool(name, **options)
        tool.__doc__ = f"Book a {name}."
        return tool

    def plain(self, name):
        """As a vendor ships it: not decorated."""
        function = self.world.action(name)
        function.__doc__ = f"Book a {name}."
        return function
