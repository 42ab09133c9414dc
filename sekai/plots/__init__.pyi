from sekai.plots._markets import book_episode as book_episode
from sekai.plots._markets import depth as depth
from sekai.plots._markets import liquidation as liquidation
from sekai.plots._markets import positions as positions
from sekai.plots._markets import quotes as quotes
from sekai.plots._results import backtest as backtest
from sekai.plots._results import comparison as comparison
from sekai.plots._results import study as study
