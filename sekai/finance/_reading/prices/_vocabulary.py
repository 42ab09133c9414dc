"""What vendors call their columns."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

# Within a role, an earlier word wins over a later one.
_WORDS = {
    "adjusted": """adjclose adjustedclose closeadj closeadjusted adjusted adjcloseprice adjustedcloseprice
        adjustedclosingprice adjprice adjustedprice adjclosingprice adjlast clotureajustee coursajuste
        cierreajustado fechamentoajustado adjschluss bereinigterschlusskurs chiusuraaggiustata 調整後終値
        adjcp adjustedlast priceadj priceadjusted splitadjustedclose adjustmentclose""",
    "close": """close closelast closeprice closingprice closing pxlast lastprice dernier cloture schluss
        schlusskurs zuletzt letzter ultimo cierre fechamento chiusura slot slotkoers laatste zamkniecie
        ostatnio kapanis stangning закрытие 收盘 收盘价 收盤價 終値 종가 closepx clspric prccd dlyclose""",
    "price": """price last settle settlement settlementprice mid midprice nav prc value rate kurs preis prix
        cours precio preco prezzo koers cena цена dlyprc ltp lasttradedprice""",
    "open": """open openprice openingprice pxopen ouv ouverture eroffnung eroffnungskurs erster apertura
        abertura otwarcie откр 开盘 开盘价 始値 시가 openpx opnpric openprc prcod dlyopen""",
    "high": """high highprice pxhigh plushaut hoch tageshoch maximo maxima massimo hoog najwyzszy макс 最高
        最高价 高値 고가 highpx hghpric askhi prchd dlyhigh""",
    "low": """low lowprice pxlow plusbas tief tagestief minimo minima laag najnizszy мин 最低 最低价 安値
        저가 lowpx lwpric bidlo prcld dlylow""",
    "quote": "bid ask bidprice askprice",
    "volume": """volume vol realvolume pxvolume volumen volumi wolumen stucke sharestraded totaltradedquantity
        basevolume volumefrom объем 成交量 出来高 거래량 totaltradequantity tradedquantity tottrdqty
        ttltradgvol noofshares sharevolume tradingvolume cshtrd dlyvol tickvolume tickvol adjvolume""",
    "date": """date tradedate tradingdate pricedate datetime timestamp opentime timeopen dates datum fecha
        data tarih дата 日期 交易日期 日付 날짜 일자 gmttime localtime observationdate datadate asofdate
        dtyyyymmdd unix unixtime unixtimestamp epoch closetime tsevent""",
    "clock": "time timeofday hour heure uhrzeit zeit hora ora tijd czas время 时间 時刻",
    "asset": """ticker symbol tic tickers symbols tickersymbol sym asset instrument security pair tscode code
        stockcode isin permno secid symbole simbolo тикер 代码 股票代码 コード stock coin name""",
    "other": """spread dividends dividend stocksplits splits capitalgains change changepercent pctchange
        variation openint openinterest marketcap turnover totalvolume quotevolume dollarvolume
        instrumentid publisherid rtype""",
}
_DESCRIPTIVE = """name company currency ccy exchange market venue sector industry country region description
    note notes comment comments remark remarks source type category class status unit units weekday day
    dayofweek month quarter timezone cusip sedol figi"""
_BRACKETS = re.compile(r"(?<=\S)\s*[(\[].*[)\]]\s*$|^\d+[a-z]?\.\s+")
_ADJUSTED = re.compile(r"[(\[]\s*adj(?:\.|usted)?\s*[)\]]", re.IGNORECASE)
VOLUME = re.compile(r"(?:split)?adj\w*vol|voladj|volume(?!.*(?:weight|price|avg|average|change|ratio))")
RETURNS = re.compile(r"(?i)(?<![a-z])(?:log|dly)?(?:ret[sx]?|pct|chg)(?![a-z])|return|rendite|rendement")
NAMES_DATES = re.compile(r"(?i)date|datum|month|yyyy|dt$")
NAMES_TIMES = re.compile(
    r"(?i)(?<![a-z])(?:time|epoch|unix|ts(?![a-z]))|(?:time|stamp|start|seen|_at)$|^(?:t|when|index|)$"
)
NAMES_YEARS = re.compile(
    r"c?fy|cy|yr|(?:f|fiscal|calendar)?year|\w*jahr|annee|anno|ano|jaar|rok|год|年[度份]?"
)
_INITIALS = {"o": "open", "h": "high", "l": "low", "c": "close", "v": "volume", "t": "timestamp"}
PRICES = ("adjusted", "close", "price")
FIELDS = (*PRICES, "open", "high", "low", "quote", "volume", "other")
TIMES = ("date", "clock")


def plain(text: str) -> str:
    """`text` without case, accents, spaces and punctuation."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text.casefold())))


_MEANINGS = {
    plain(word): (role, rank) for role, words in _WORDS.items() for rank, word in enumerate(words.split())
}


@lru_cache(maxsize=4096)
def meaning(label: str) -> tuple[str, int]:
    """The role of a column, or "" if it is unknown, and its rank among the names of that role."""
    word = plain(_BRACKETS.sub("", label))
    found = _MEANINGS.get(plain(label)) or _MEANINGS.get(word, ("", 0))
    if found[0] in PRICES and _ADJUSTED.search(label):
        return "adjusted", 0
    return found


def role(label: str) -> str:
    return meaning(label)[0]


def is_adjusted(label: str) -> bool:
    return role(label) == "adjusted" or "adj" in plain(label).replace("unadj", "")


def is_descriptive(label: str) -> bool:
    """Whether text is to be expected under `label`."""
    words = {plain(label), *map(plain, re.split(r"[ _]", label))}
    return (
        role(label) in ("asset", "other", *TIMES) or not words.isdisjoint(_DESCRIPTIVE.split()) or not label
    )


def best(labels: list[str] | dict[int, str], columns: Iterable[int], *roles: str) -> list[int]:
    """Those of `columns` that have one of `roles`, the preferred first."""
    found = [column for column in columns if role(labels[column]) in roles]
    return sorted(found, key=lambda column: (roles.index(role(labels[column])), meaning(labels[column])[1]))


def spelled_out(labels: list[str]) -> list[str]:
    """`labels` with the initials of bars in full. Short of all four, initials are tickers."""
    if not {"o", "h", "l", "c"} <= {label.lower() for label in labels} or len(labels) > 12:
        return labels
    return [_INITIALS.get(label.lower(), label) for label in labels]


def field_and_ticker(label: str) -> tuple[str, str] | None:
    """The two halves of a label such as AAPL.Close, Close_AAPL or ('Close', 'AAPL')."""
    label = re.sub(r"[()']", "", label)
    cuts = [(label[: cut.start()], label[cut.end() :]) for cut in re.finditer(r"[ _.,:|/-]+", label)]
    pairs = [pair for cut in cuts for pair in (cut, cut[::-1]) if pair[1] and role(pair[0]) in FIELDS]
    return max(pairs, key=lambda pair: len(pair[0]), default=None)
